#!/usr/bin/env bash
# Builds the release into dist/: a manylinux_2_28 wheel with both vendors' kernels, and an sdist.
# It needs Debian 12 on x86-64, Rust, micromamba, maturin and unzip.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
source ci/machine.sh

export GROUPMM_CUDA_ARCHS=${GROUPMM_CUDA_ARCHS:-all} GROUPMM_HIP_ARCHS=${GROUPMM_HIP_ARCHS:-all}
export GROUPMM_STRICT_BUILD=1
[[ $GROUPMM_CUDA_ARCHS == none ]] || ci/fetch-toolchain.sh cuda
[[ $GROUPMM_HIP_ARCHS == none ]] || ci/fetch-toolchain.sh hip
ci/fetch-toolchain.sh manylinux
export GROUPMM_SYSROOT_CXX=$manylinux_cxx

rm -rf dist
# maturin checks the extension module against the tag.
CARGO_TARGET_DIR=$PWD/target/wheel CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=$manylinux_cxx \
  maturin build --quiet --release --strip --compatibility manylinux_2_28 --auditwheel check --out dist
maturin sdist --out dist

# No tool sees the shims inside that module, so it unpacks them as it does for a user.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unzip -q dist/*.whl -d "$work"
(cd "$work" && XDG_CACHE_HOME=$work python3 -m groupmm kernels > /dev/null)
libraries=("$work"/groupmm/*.so)
[[ $GROUPMM_CUDA_ARCHS == none ]] || libraries+=("$work"/groupmm/shims/cutlass-shim-*.so)
[[ $GROUPMM_HIP_ARCHS == none ]] || libraries+=("$work"/groupmm/shims/ck-shim-*.so)
for library in "${libraries[@]}"; do
  headers=$(objdump --private-headers "$library")
  newest=$(grep -oP '\bGLIBC_\K[\d.]+' <<< "$headers" | sort -V | tail -n 1)
  echo "${library##*/} needs glibc $newest"
  sort --check --version-sort <<< "$newest"$'\n'2.28
  if grep -E 'NEEDED|R(UN)?PATH|GLIBCXX|CXXABI|GLIBC_[A-Z]|GCC_([89]|[1-9][0-9])\.' <<< "$headers" |
    grep -vE 'NEEDED +(ld-linux-x86-64|lib(c|m|dl|rt|pthread|gcc_s))\.so'; then
    echo "$0: manylinux_2_28 does not have those" >&2
    exit 1
  fi
done
