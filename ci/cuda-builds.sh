#!/usr/bin/env bash
# Usage: ci/cuda-builds.sh inspect|run
#
# Builds for single NVIDIA architectures. `inspect` checks which code each one carries, and the
# machine code of target/debug/groupmm. `run` needs a Hopper GPU, and runs the suite there on as
# much of the other generations' code as can.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
source ci/machine.sh
export CARGO_TARGET_DIR=$PWD/target/cuda-builds GROUPMM_HIP_ARCHS=none
groupmm=$CARGO_TARGET_DIR/debug/groupmm
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

build() {
  GROUPMM_CUDA_ARCHS=$1 cargo build --quiet --locked --bin groupmm
}

# Usage: carries ARCHITECTURE MACHINE-CODE PTX FAMILIES. It leaves the shim in $work/shim.so.
carries() {
  build "$1"
  XDG_CACHE_HOME=$work "$groupmm" kernels > "$work/kernels"
  mv "$work"/groupmm/shims/cutlass-shim-*.so "$work/shim.so"
  distinct() { grep -oP "$1" | sort -uV | xargs; }
  diff <(printf '%s\n' "${@:2}") <(
    cuobjdump --list-elf "$work/shim.so" | distinct '\.\Ksm_\w+'
    cuobjdump --list-ptx "$work/shim.so" | distinct '\.\Ksm_\w+'
    distinct '\bsm\d+(?=_)' < "$work/kernels"
  )
}

case ${1:-} in
  inspect)
    c++ -Icutlass-shim -isystem "$toolchains/cuda/nvidia/cu13/include" tests/small_tensors.cpp \
      -o "$work/small_tensors"
    "$work/small_tensors"
    carries sm90 "sm_90 sm_90a" sm_90 "sm80 sm90"
    # With the system's own compiler, as users build. Every other job has the release's sysroot.
    unset GROUPMM_SYSROOT_CXX
    carries sm100 sm_100 "sm_100 sm_100f" "sm80 sm100"
    cuobjdump --dump-ptx "$work/shim.so" > "$work/ptx"
    for size in 1 2; do grep --count "tcgen05.mma.cta_group::$size" "$work/ptx"; done
    # An odd register in a descriptor is the miscompile that decode/copies.cuh steers around.
    XDG_CACHE_HOME=$work target/debug/groupmm kernels > /dev/null
    cuobjdump --dump-sass "$work"/groupmm/shims/cutlass-shim-*.so | grep -o '\bdesc\[UR[0-9]*]' |
      sort -u > "$work/descriptors"
    diff "$work/descriptors" <(grep '[02468]]' "$work/descriptors")
    ;;
  run)
    export GROUPMM_BACKEND=cuda
    build sm80
    "$groupmm" check
    GROUPMM_SM100_STAND_IN=1 build sm90
    "$groupmm" kernels | grep --count sm100_
    "$groupmm" check
    ;;
  *)
    echo "usage: $0 inspect|run" >&2
    exit 2
    ;;
esac
