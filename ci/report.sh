#!/usr/bin/env bash
# Usage: ci/report.sh [BENCH ARGUMENTS...]
#
# Builds groupmm for this machine's GPU, checks it and times it, and writes groupmm-report.txt in the
# current folder. That holds versions, device names and results, and is sent nowhere.
set -euo pipefail
repository=$(dirname "$(dirname "$(realpath "$0")")")
source "$repository/ci/machine.sh"
"$repository/ci/fetch-toolchain.sh"
# Naming the backend makes it a failure to find no GPU.
if [[ -z ${GROUPMM_BACKEND:-} ]] && has_amd_gpu; then export GROUPMM_BACKEND=hip; fi

groupmm() {
  cargo run --quiet --locked --release --manifest-path "$repository/Cargo.toml" --bin groupmm -- "$@"
}

# A failure belongs in the report, so the later steps still run.
status=0
step() {
  printf '\n$ %s\n' "$*"
  "$@" 2>&1 || status=1
}

echo "building, which takes several minutes" >&2
{
  git -C "$repository" describe --always --dirty 2> /dev/null || true
  uname -srm
  cat "$rocm/.info/version" 2> /dev/null || true
  step groupmm --version
  step groupmm devices
  step groupmm check
  step groupmm bench "$@"
  exit $status
} | tee groupmm-report.txt
