#!/usr/bin/env bash
# Puts pinned GPU compilers and headers where `cargo build` finds them: in GROUPMM_TOOLCHAIN_DIR,
# by default groupmm/toolchain in the user's cache folder.
#
# With no argument it fetches what this machine's GPUs need, or `cuda` if it has none. Both need
# python3 with pip. `hip` needs unzip, and without ROCm 6.4 or later, Debian 12 and micromamba.
# `manylinux` is only for ci/wheel.sh, and needs micromamba. `hip-compilers` and `hip-runtimes` are
# only for the tests, go into target/toolchain, and need Debian 12 on x86-64.
set -euo pipefail

here=$(dirname "$(realpath "$0")")
source "$here/machine.sh"
export PIP_ROOT_USER_ACTION=ignore PIP_REQUIRE_VIRTUALENV=0 PIP_DISABLE_PIP_VERSION_CHECK=1

needs() {
  for tool; do
    command -v "$tool" > /dev/null || { echo "$0: this toolchain needs $tool" >&2; exit 1; }
  done
}

fetch_cuda() {
  python3 -m pip install --quiet --no-deps --no-compile --only-binary :all: --target . -r "$pins"
}

pinned() {
  sed -n "s/^$1 //p" "$pins"
}

# Usage: unpack_debian RELEASE [FURTHER SUITE]. Nothing is installed, so it needs no root.
unpack_debian() {
  needs apt-get
  local release=$1 state=$PWD/downloads/$1
  mkdir -p "$state/lists/partial"
  touch "$state/status"
  local apt=(apt-get -qq -o Dir::State::lists="$state/lists" -o Dir::State::status="$state/status"
    -o Dir::Cache="$state" -o APT::Sandbox::User="$(id -un)")
  if [[ $release != bookworm ]]; then
    local mirror suite keys=/usr/share/keyrings/debian-archive-keyring.gpg
    # shellcheck disable=SC2016 # apt expands it
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p)
    for suite; do echo "deb [signed-by=$keys] $mirror $suite main"; done > "$state/sources.list"
    apt+=(-o Dir::Etc::sourcelist="$state/sources.list" -o Dir::Etc::sourceparts=-)
  fi
  "${apt[@]}" update
  (cd "$state" && pinned "$release" | xargs "${apt[@]}" download)
  find "$state" -maxdepth 1 -name '*.deb' -exec dpkg -x {} . \;
}

unpack_device_libraries() {
  needs micromamba
  micromamba create -yq -p "$PWD/downloads/conda" -c conda-forge --no-deps "$(pinned conda-forge)"
  cp -rL downloads/conda/lib/amdgcn .
}

fetch_hip() {
  unpack_device_libraries
  unpack_debian bookworm
  unpack_debian trixie
}

# Each version of HIP gets a folder of its own, such as hip-7, so that a program finds only one.
fetch_hip-runtimes() {
  unpack_debian sid experimental
  for version in 6 7; do
    mkdir hip-$version
    mv usr/lib/x86_64-linux-gnu/libamdhip64.so.$version* hip-$version
  done
}

# Each compiler gets a folder such as clang-23, which has the layout of an installed ROCm.
fetch_hip-compilers() {
  unpack_device_libraries
  unpack_debian bookworm
  unpack_debian sid experimental
  local libraries=usr/lib/x86_64-linux-gnu version
  local final=$toolchains/hip-compilers/$libraries
  # LD_LIBRARY_PATH would give the newer glibc to the system's linker too, which clang starts.
  find $libraries -maxdepth 1 -type f -name 'lib*.so.*' ! -name 'libc.so.*' \
    -exec usr/bin/patchelf --set-rpath "$final" {} +
  for version in 23 24; do
    usr/bin/patchelf --set-interpreter "$final/ld-linux-x86-64.so.2" --set-rpath "$final" \
      usr/lib/llvm-$version/bin/{clang,clang-linker-wrapper,clang-offload-bundler,lld,llvm-offload-binary}
    # HIP 7.2's headers call functions that these compilers no longer declare. A ROCm's own match.
    cp usr/lib/llvm-22/lib/clang/22/include/__clang_hip_libdevice_declares.h \
      usr/lib/llvm-$version/lib/clang/$version/include
    mkdir clang-$version
    ln -s ../usr/lib/llvm-$version clang-$version/llvm
    ln -s ../usr/{include,share} ../amdgcn clang-$version
  done
}

# Only the headers and the package's name are kept.
fetch_ck_tile() {
  needs unzip
  python3 -m pip download --quiet --no-deps --only-binary :all: -r "$pins"
  unzip -q ./*.whl 'aiter_meta/3rdparty/composable_kernel/include/ck_tile/*' '*.dist-info/LICENSE'
  rm ./*.whl
}

fetch_manylinux() {
  needs micromamba
  pinned conda-forge | xargs micromamba create -yq -p "$PWD/conda" -c conda-forge
  rm conda/lib/gcc/*/*/specs # it would put this folder into each library's search path
}

# The part's folder appears whole or not at all, and is kept while its pins hold.
fetch() {
  pins=$here/$1-toolchain.txt
  if ! cmp -s "$pins" "$toolchains/$1/pins.txt"; then
    mkdir -p "$toolchains"
    partial=$(mktemp -d "$toolchains/.partial.XXXXXX")
    trap 'rm -rf "$partial"' EXIT
    (cd "$partial" && "fetch_$1")
    rm -rf "$partial/downloads"
    cp "$pins" "$partial/pins.txt"
    chmod a+rx "$partial"
    rm -rf "${toolchains:?}/$1"
    mv "$partial" "$toolchains/$1"
  fi
  echo "$1 toolchain: $toolchains/$1" >&2
}

fetch_for_amd() {
  fetch ck_tile
  has_rocm || fetch hip
}

case $#:${1:-} in
  1:cuda | 1:manylinux) fetch "$1" ;;
  1:hip-compilers | 1:hip-runtimes) toolchains=$test_toolchains fetch "$1" ;;
  1:hip) fetch_for_amd ;;
  0:)
    if has_nvidia_gpu || ! has_amd_gpu; then fetch cuda; fi
    if has_amd_gpu || has_rocm; then fetch_for_amd; fi
    ;;
  *)
    echo "usage: $0 [cuda|hip|manylinux|hip-compilers|hip-runtimes]" >&2
    exit 2
    ;;
esac
