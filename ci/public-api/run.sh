#!/usr/bin/env bash
# Prints groupmm's public Rust items. It needs the HIP headers, for the `hip-runtime-sys` feature.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/../.."
source ci/machine.sh
target=${CARGO_TARGET_DIR:-target}

HIP_PATH=$(hip_headers) RUSTDOC=$PWD/ci/public-api/rustdoc.sh \
  cargo rustdoc --quiet --locked --lib --all-features -- -Z unstable-options --output-format json
cargo run --quiet --locked --manifest-path ci/public-api/Cargo.toml \
  --target-dir "$target/public-api" -- "$target/doc/groupmm.json"
