#!/usr/bin/env bash
# Puts pinned GPU compilers and headers where `cargo build` finds them: in GROUPMM_TOOLCHAIN_DIR,
# by default groupmm/toolchain in the user's cache folder. Needs python3 with pip.
set -euo pipefail

here=$(dirname "$(realpath "$0")")
root=${GROUPMM_TOOLCHAIN_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/groupmm/toolchain}

# Usage: fetch NAME PINS. The folder appears whole or not at all, and is kept while the pins hold.
fetch() {
  local target=$root/$1 pins=$2
  if ! cmp -s "$pins" "$target/pins.txt"; then
    mkdir -p "$root"
    partial=$(mktemp -d "$root/.partial.XXXXXX")
    trap 'rm -rf "$partial"' EXIT
    PIP_ROOT_USER_ACTION=ignore PIP_REQUIRE_VIRTUALENV=0 python3 -m pip install --quiet --no-deps \
      --no-compile --only-binary :all: --target "$partial" --requirement "$pins"
    cp "$pins" "$partial/pins.txt"
    chmod a+rx "$partial"
    rm -rf "$target"
    mv "$partial" "$target"
  fi
  echo "$1 toolchain: $target" >&2
}

case "${1:-}" in
  cuda) fetch cuda "$here/cuda-toolchain.txt" ;;
  hip) fetch hip "$here/hip-toolchain.txt" ;;
  *)
    echo "usage: $0 cuda|hip" >&2
    exit 2
    ;;
esac
