#!/usr/bin/env bash
# Usage: ci/report.sh [BENCH ARGUMENTS...]
#
# Checks the installed groupmm on this machine's GPU, times it beside its peers, and writes
# groupmm-report.txt in the current folder. That holds versions, device names and results, and is sent
# nowhere. If the package is not installed, it builds the command and leaves PyTorch out.
#
# It ends within GROUPMM_REPORT_SECONDS, by default 870. A step that runs out of time has failed.
set -euo pipefail
repository=$(dirname "$(dirname "$(realpath "$0")")")
source "$repository/ci/machine.sh"
# Naming the backend makes it a failure to find no GPU.
if [[ -z ${GROUPMM_BACKEND:-} ]]; then
  if has_amd_gpu; then export GROUPMM_BACKEND=hip; elif has_nvidia_gpu; then export GROUPMM_BACKEND=cuda; fi
fi
export PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1
limit=${GROUPMM_REPORT_SECONDS:-870}
# The checks and the tests mostly keep the host busy, so each has up to 8 processes.
processes=$(($(nproc) > 16 ? 8 : ($(nproc) + 1) / 2))
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
touch "$work/failed"

has() {
  python3 -c "import $1" &> /dev/null
}

# Usage: within PERCENT COMMAND... It stops the command once that part of the time has passed.
within() {
  local left=$((limit * $1 / 100 - SECONDS)) status=124
  if ((left > 0)); then
    timeout --kill-after=5 $left "${@:2}" 2>&1 && return || status=$?
  fi
  case $status in 124 | 137) echo "FAILED: it ran out of time" ;; *) echo "FAILED with status $status" ;; esac
  return 1
}

# Usage: step PERCENT COMMAND... A failure belongs in the report, so the later steps still run.
step() {
  printf '\n[%d s] $ %s\n' $SECONDS "${*:2}"
  within "$@" || echo "${*:2}" >> "$work/failed"
}

# Usage: each PERCENT COMMAND... It runs the command with the words of each line of its input, several
# at a time. Of one that passes, it prints only the last line.
each() {
  local words lines=0
  printf '\n[%d s] $ %s ...\n' $SECONDS "${*:2}"
  while read -ra words; do
    lines=$((lines + 1))
    while (($(jobs -rp | wc -l) >= processes)); do wait -n || true; done
    if output=$(within "$@" "${words[@]}" < /dev/null); then
      printf '%s\n  %s\n' "${words[*]}" "${output##*$'\n'}"
    else
      printf '%s\n%s\n' "${words[*]}" "$(tail -n 60 <<< "$output")"
      echo "${*:2} ${words[*]}" >> "$work/failed"
    fi &
  done
  wait
  ((lines > 0)) || echo "${*:2} found nothing to run" >> "$work/failed"
}

# Given a name that it lacks, `check` lists its cases. It fails if it skips all that it is
# given, so they run in batches.
cases() {
  { "${groupmm[@]}" check _ 2>&1 || true; } | sed -n 's/.*the cases are //p' | tr -d , | xargs -rn 6
}

# One of these measures the GPU, and so needs it alone.
alone=python/tests/test_gpu.py
pytest=(python3 -m pytest --quiet --tb=short -p no:cacheprovider -m gpu)
# Those that cannot be imported are among them, so that the report says why.
gpu_test_files() {
  { within 55 "${pytest[@]}" --collect-only --ignore $alone || true; } |
    sed -nE 's/^(_* ERROR collecting )?(python\S*\.py)(::| _).*/\2/p' | sort -u
}

layers=(python3 bench/moe.py --eager --rounds 5)
loops=(torch-loop torch-grouped-mm)

report() {
  git describe --always --dirty 2> /dev/null || true
  uname -srm
  cat "$rocm/.info/version" 2> /dev/null || true
  python3 -m pip list 2> /dev/null | grep -iE '^(groupmm|torch|transformers|peft|triton|amd.aiter) ' || true
  step 100 "${groupmm[@]}" --version
  step 100 "${groupmm[@]}" devices
  cases | each 55 "${groupmm[@]}" check --quick > "$work/checks" &
  if $has_pytorch; then gpu_test_files | each 55 "${pytest[@]}"; fi
  wait
  cat "$work/checks"
  step 65 "${groupmm[@]}" bench "$@"
  if ! $has_pytorch; then
    printf '\nThe tests and the peers were left out: they need the package, PyTorch, NumPy and pytest.\n'
    return
  fi
  step 72 "${pytest[@]}" $alone
  step 80 python3 bench/compare.py parity parity-decode
  step 90 "${layers[@]}" bf16 fp8 mxfp4 int4 --tokens 16 256 8192 --peers "${loops[@]}"
  step 94 "${layers[@]}" training --only qwen3 --tokens 8192 --peers "${loops[@]}"
  # aiter compiles its kernels as they are first called, so it comes last.
  if python3 -c 'import torch; assert torch.version.hip' 2> /dev/null && has aiter; then
    step 100 "${layers[@]}" bf16 fp8 --only qwen3 --tokens 16 256 8192 --peers aiter
  fi
}

groupmm=(python3 -m groupmm) has_pytorch=false
if has groupmm._native; then
  if has 'numpy, pytest, torch'; then has_pytorch=true; fi
else
  echo "building, which takes several minutes" >&2
  "$repository/ci/fetch-toolchain.sh"
  groupmm=(cargo run --quiet --locked --release --manifest-path "$repository/Cargo.toml" --bin groupmm --)
  "${groupmm[@]}" --version > /dev/null
  SECONDS=0
fi

# `bench` may be given a file, which lies in the caller's folder.
arguments=()
for argument; do
  if [[ -f $argument ]]; then argument=$(realpath "$argument"); fi
  arguments+=("$argument")
done
(
  cd "$repository"
  report "${arguments[@]}"
  printf '\n[%d s] %d failed\n' $SECONDS "$(wc -l < "$work/failed")"
  cat "$work/failed"
) | tee groupmm-report.txt
[[ ! -s $work/failed ]]
