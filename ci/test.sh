#!/usr/bin/env bash
# Usage: ci/test.sh [CELL...]
#
# Builds every kernel, then runs the cells of ci/matrix.sh that this machine can, and prints each as
# passed, failed or skipped. A cell that is named is never skipped.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
source ci/matrix.sh

for cell; do
  [[ " ${cells[*]} " == *" $cell "* ]] || { echo "$0: the cells are ${cells[*]}" >&2; exit 2; }
done

export GROUPMM_CUDA_ARCHS=${GROUPMM_CUDA_ARCHS:-all} GROUPMM_HIP_ARCHS=${GROUPMM_HIP_ARCHS:-all}
export GROUPMM_STRICT_BUILD=1
python3 -m venv .venv
# shellcheck source=/dev/null
source .venv/bin/activate
if has_amd_gpu; then
  # PyPI has only the build for CUDA.
  pip install --quiet "$(grep ^torch ci/requirements.txt)" \
    --index-url "${GROUPMM_TORCH_ROCM_INDEX:?name the package index of PyTorch for this ROCm}"
fi
pip install --quiet --disable-pip-version-check --requirement ci/requirements.txt

# Every cell tests the release's own kernels, which are thus compiled only once.
ci/wheel.sh
export GROUPMM_SYSROOT_CXX=$manylinux_cxx
pip install --quiet --disable-pip-version-check --force-reinstall dist/*.whl
cargo test --locked --no-run
echo "built in $SECONDS s"

results=$(mktemp -d)
trap 'rm -rf "$results"' EXIT

# In a shell of its own, so that its first failing command ends it.
run_cell() {
  local start=$SECONDS outcome=passed
  bash -euo pipefail -c "source ci/matrix.sh; set -x; cell_$1" &> "$results/$1.log" || outcome=failed
  cat "$results/$1.log"
  echo "$outcome in $((SECONDS - start)) s" > "$results/$1"
}

chosen=("${@:-${cells[@]}}")
for cell in "${chosen[@]}"; do
  if (($# == 0)) && reason=$(reason_to_skip "$cell") && [[ -n $reason ]]; then
    echo "skipped: $reason" > "$results/$cell"
  elif [[ $cell == hip-gfx* || $cell == cuda-compiled ]]; then
    run_cell "$cell" & # the interpreter and the disassembler use one core
  else
    run_cell "$cell"
  fi
done
wait

for cell in "${chosen[@]}"; do
  printf '%-15s %s\n' "$cell" "$(< "$results/$cell")"
done | tee "$results/summary"
! grep --quiet failed "$results/summary"
