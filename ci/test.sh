#!/usr/bin/env bash
# Every linter and test. Those that need a GPU run if there is one, and are skipped otherwise.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."

ci/fetch-toolchain.sh cuda
python3 -m venv .venv
source .venv/bin/activate
pip install --quiet --disable-pip-version-check --requirement ci/requirements.txt

cargo fmt --all --check
find cutlass-shim include tests -name '*.cu' -o -name '*.cuh' -o -name '*.[ch]' |
  xargs clang-format --dry-run --Werror
ruff format --check
ruff check
mypy

cargo clippy --locked --workspace --all-targets -- -D warnings
cargo clippy --locked --no-default-features -- -D warnings
RUSTDOCFLAGS='-D warnings' cargo doc --locked --no-deps
# The packaged libclang has no standard headers of its own.
LIBCLANG_PATH=$(echo "$PWD"/.venv/lib/*/site-packages/clang/native) \
  BINDGEN_EXTRA_CLANG_ARGS="-isystem $(cc -print-file-name=include)" \
  cargo test --locked -- --include-ignored
cargo run --locked --example moe

pip install --quiet --disable-pip-version-check --force-reinstall .
pytest --quiet
