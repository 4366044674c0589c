#!/usr/bin/env bash
# Installs groupmm in each way but the wheel's and the C library's, which other jobs use, and runs
# a GEMM with each outside the checkout. The git URL has the last commit.
set -euo pipefail
repository=$(dirname "$(dirname "$(realpath "$0")")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# They all have the same dependencies, and need not be fast.
export CARGO_TARGET_DIR=$repository/target/packages CARGO_PROFILE_RELEASE_OPT_LEVEL=0
kernels=$("$repository/target/debug/groupmm" kernels)
cd "$work"

# Usage: works COMMAND...
works() {
  [[ $("$@" kernels) == "$kernels" ]]
  "$@" check --quick empty_groups | tail -n 1
}

for source in "$repository"/dist/*.tar.gz "git+file://$repository"; do
  rm -rf site
  pip install --quiet --no-cache-dir --target site "$source"
  cmp site/groupmm-*.dist-info/licenses/NOTICE "$repository/NOTICE"
  works env PYTHONPATH=site python -m groupmm
done

cargo install --quiet --locked --git "file://$repository" --root installed groupmm
works installed/bin/groupmm

cargo package --quiet --locked --allow-dirty --no-verify --manifest-path "$repository/Cargo.toml" --package groupmm
tar -xf "$CARGO_TARGET_DIR"/package/groupmm-*.crate
cmp groupmm-*/NOTICE "$repository/NOTICE"
cargo install --quiet --locked --path groupmm-*/ --root unpacked
works unpacked/bin/groupmm

# The README's first command fetches nothing for a machine without a GPU.
# shellcheck source=machine.sh
source "$repository/ci/machine.sh"
if ! has_nvidia_gpu && ! has_amd_gpu; then
  GROUPMM_CUDA_ARCHS='' GROUPMM_HIP_ARCHS='' GROUPMM_TOOLCHAIN_DIR=$work/toolchains \
    "$repository/ci/try.sh" | grep 'match a plain loop'
  [[ ! -e toolchains/cuda ]]
fi
