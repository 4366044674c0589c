#!/usr/bin/env bash
# Puts pinned GPU compilers and headers where `cargo build` finds them: in GROUPMM_TOOLCHAIN_DIR,
# by default groupmm/toolchain in the user's cache folder.
#
# `cuda` needs python3 with pip. `hip` needs Debian 12 and micromamba as well.
set -euo pipefail

vendor=${1:-}
if [[ $vendor != cuda && $vendor != hip ]]; then
  echo "usage: $0 cuda|hip" >&2
  exit 2
fi
pins=$(dirname "$(realpath "$0")")/$vendor-toolchain.txt
root=$(realpath -m "${GROUPMM_TOOLCHAIN_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/groupmm/toolchain}")
export PIP_ROOT_USER_ACTION=ignore PIP_REQUIRE_VIRTUALENV=0 PIP_DISABLE_PIP_VERSION_CHECK=1

fetch_cuda() {
  python3 -m pip install --quiet --no-deps --no-compile --only-binary :all: --target . -r "$pins"
}

pinned() {
  sed -n "s/^$1 //p" "$pins"
}

# Usage: unpack_debian RELEASE [APT OPTIONS]. Nothing is installed, so it needs no root.
unpack_debian() {
  local release=$1 state=$PWD/downloads/$1
  mkdir -p "$state/lists/partial"
  touch "$state/status"
  local apt=(apt-get -qq -o Dir::State::lists="$state/lists" -o Dir::State::status="$state/status"
    -o Dir::Cache="$state" -o APT::Sandbox::User="$(id -un)" "${@:2}")
  "${apt[@]}" update
  (cd "$state" && pinned "$release" | xargs "${apt[@]}" download)
  find "$state" -maxdepth 1 -name '*.deb' -exec dpkg -x {} . \;
}

fetch_hip() {
  for tool in apt-get micromamba unzip; do
    command -v $tool > /dev/null || { echo "$0: the hip toolchain needs $tool" >&2; exit 1; }
  done
  unpack_debian bookworm
  local mirror keys=/usr/share/keyrings/debian-archive-keyring.gpg
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' 'Release: bookworm' | sed -n 1p)
  echo "deb [signed-by=$keys] $mirror trixie main" > downloads/trixie.list
  unpack_debian trixie -o Dir::Etc::sourcelist="$PWD/downloads/trixie.list" -o Dir::Etc::sourceparts=-
  micromamba create -yq -p "$PWD/downloads/conda" -c conda-forge --no-deps "$(pinned conda-forge)"
  cp -rL downloads/conda/lib/amdgcn .
  python3 -m pip download --quiet --no-deps --only-binary :all: --dest downloads "$(pinned pypi)"
  local headers=aiter_meta/3rdparty/composable_kernel/include/ck_tile
  unzip -q downloads/*.whl "$headers/*" -d downloads
  mv "downloads/$headers" usr/include/
  rm -rf downloads
}

# The folder appears whole or not at all, and is kept while the pins hold.
if ! cmp -s "$pins" "$root/$vendor/pins.txt"; then
  mkdir -p "$root"
  partial=$(mktemp -d "$root/.partial.XXXXXX")
  trap 'rm -rf "$partial"' EXIT
  (cd "$partial" && "fetch_$vendor")
  cp "$pins" "$partial/pins.txt"
  chmod a+rx "$partial"
  rm -rf "${root:?}/$vendor"
  mv "$partial" "$root/$vendor"
fi
echo "$vendor toolchain: $root/$vendor" >&2
