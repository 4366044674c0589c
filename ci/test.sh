#!/usr/bin/env bash
# Usage: ci/test.sh [--full | JOB...]
#
# Installs what the tests need, builds the kernels, runs jobs of ci/jobs.sh, and prints each as
# passed, failed or skipped. With no argument it makes the default run. `--full` adds the rest of
# the matrix. A job that is named is never skipped.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
source ci/jobs.sh

case $* in
  '') run=default listed=("${all_jobs[@]}") ;;
  --full) run=full listed=("${all_jobs[@]}") ;;
  *) run=named listed=("$@") ;;
esac

results=$(mktemp -d)
trap 'rm -rf "$results"' EXIT

chosen=()
for job in "${listed[@]}"; do
  if [[ $job == *' '* || " ${all_jobs[*]} " != *" $job "* ]]; then
    echo "usage: $0 [--full | JOB...], where the jobs are ${all_jobs[*]}" >&2
    exit 2
  elif [[ $run != named ]] && reason=$(reason_to_skip "$job" $run) && [[ -n $reason ]]; then
    echo "skipped: $reason" > "$results/$job"
  else
    chosen+=("$job")
  fi
done

# Cargo rebuilds when one of these changes, so every job has the same values.
use_architectures_of "${chosen[@]}"
export GROUPMM_STRICT_BUILD=1 GROUPMM_SYSROOT_CXX=$manylinux_cxx
# A profile of this machine would change the choices that tests expect.
export GROUPMM_PROFILE=none
python3 -m venv .venv
# shellcheck source=/dev/null
source .venv/bin/activate
# The packaged libclang has no standard headers of its own.
LIBCLANG_PATH=$(python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/clang/native
BINDGEN_EXTRA_CLANG_ARGS="-isystem $(cc -print-file-name=include)"
export LIBCLANG_PATH BINDGEN_EXTRA_CLANG_ARGS

install_requirements() {
  if has_amd_gpu; then
    # PyPI has only the build for CUDA.
    pip_install "$(grep ^torch ci/requirements.txt)" \
      --index-url "${GROUPMM_TORCH_ROCM_INDEX:?name the package index of PyTorch for this ROCm}"
  fi
  pip_install --requirement ci/requirements.txt
}

# The build needs only maturin, so PyTorch and the rest are installed while it runs.
pip_install "$(grep ^maturin ci/requirements.txt)"
install_requirements &
# Every job tests the release's own kernels, which are thus compiled only once.
ci/wheel.sh
wait $!
pip_install --force-reinstall dist/*.whl
cargo test --locked --no-run
echo "built for $GROUPMM_CUDA_ARCHS and $GROUPMM_HIP_ARCHS in $SECONDS s"

# In a shell of its own, so that its first failing command ends it.
run_job() {
  local start=$SECONDS outcome=passed
  bash -euo pipefail -c "source ci/jobs.sh; set -x; job_$1" &> "$results/$1.log" || outcome=failed
  flock "$results" cat "$results/$1.log"
  echo "$outcome in $((SECONDS - start)) s" > "$results/$1"
}

# Most jobs use one core, and some wait for cargo's lock, so one more runs than there are cores.
cores=$(nproc)
for job in "${chosen[@]}"; do
  # A job on a GPU runs alone.
  [[ " ${gpu_jobs[*]} " == *" $job "* ]] && others=0 || others=$cores
  while (($(jobs -pr | wc -l) > others)); do wait -n || true; done
  if ((others)); then run_job "$job" & else run_job "$job"; fi
done
wait

for job in "${listed[@]}"; do
  printf '%-15s %s\n' "$job" "$(< "$results/$job")"
done | tee "$results/summary"
echo "finished in $SECONDS s"
! grep --quiet --invert-match -E '^\S+ +(passed|skipped)' "$results/summary"
