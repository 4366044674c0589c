#!/usr/bin/env bash
# Builds only what this machine can use, and runs examples/moe.rs. With no GPU, a plain `cargo build`
# compiles every architecture that it has a toolchain for, as a Docker image needs.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
source ci/machine.sh

if has_nvidia_gpu || has_amd_gpu; then
  ci/fetch-toolchain.sh
else
  export GROUPMM_CUDA_ARCHS=${GROUPMM_CUDA_ARCHS:-none} GROUPMM_HIP_ARCHS=${GROUPMM_HIP_ARCHS:-none}
fi
cargo run --locked --release --no-default-features --example moe
