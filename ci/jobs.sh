# shellcheck shell=bash
# The jobs of continuous integration, which `ci/test.sh` runs. Each is a function here.
source ci/machine.sh

# In the order in which they start: the longest first, so that no core is idle at the end.
default_jobs=(cpu hip-gfx942 lint c-api kernels)
full_jobs=(hip-clang-23 hip-clang-24 hip-7-gfx942 hip-7-gfx950 hip-6-gfx942 cuda-compiled torch-oldest
  torch-newest hip-gfx90a hip-gfx950 packages hip-loading candle emulator fuzz-compiled hip-compiled)
gpu_jobs=(cuda-gpu cuda-stand-ins hip-gpu)
# shellcheck disable=SC2034
all_jobs=("${default_jobs[@]}" "${full_jobs[@]}" "${gpu_jobs[@]}" hip-mutants fuzz)

# Usage: reason_to_skip JOB default|full. It prints nothing if that run makes the job here.
reason_to_skip() {
  if [[ $2 == default && " ${full_jobs[*]} cuda-stand-ins " == *" $1 "* ]]; then
    echo "only in ci/test.sh --full"
    return
  fi
  case $1 in
    cuda-gpu) has_nvidia_gpu || echo "no NVIDIA GPU" ;;
    cuda-stand-ins) has_hopper || echo "no Hopper GPU" ;;
    hip-gpu) has_amd_gpu || echo "no AMD GPU" ;;
    hip-loading) ! grep -qs libamdhip64 /etc/ld.so.cache || echo "an installed HIP hides the tests' own" ;;
    hip-mutants | fuzz) echo "slow; name it to run it" ;;
  esac
}

# Usage: use_architectures_of JOB... The caller's own choice stands.
use_architectures_of() {
  # These are the fewest that compile every source file.
  local cuda=sm90,sm100 hip=gfx942 job
  for job; do
    case $job in
      hip-gfx942 | hip-7-gfx942 | hip-mutants) ;;
      cuda-*) cuda=all ;;
      hip-*) hip=all ;;
    esac
  done
  export GROUPMM_CUDA_ARCHS=${GROUPMM_CUDA_ARCHS:-$cuda} GROUPMM_HIP_ARCHS=${GROUPMM_HIP_ARCHS:-$hip}
}

job_lint() {
  cargo fmt --all --check
  for crate in ci/public-api examples/candle fuzz; do
    cargo fmt --check --manifest-path $crate/Cargo.toml
  done
  git ls-files -z -- '*.cpp' '*.cu' '*.cuh' '*.hip' '*.[ch]' | xargs -0 clang-format --dry-run --Werror
  ruff format --check
  ruff check
  mypy
  git ls-files -z -- .ci/run '*.sh' | xargs -0 shellcheck --external-sources --source-path=ci
  from_conda_forge actionlint=1.7
  target/conda/actionlint/bin/actionlint
  # In target/debug, these would hold up the other jobs at cargo's lock.
  export CARGO_TARGET_DIR=$PWD/target/lint
  HIP_PATH=$(hip_headers) cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
  cargo clippy --locked --no-default-features -- -D warnings
  HIP_PATH=$(hip_headers) RUSTDOCFLAGS='-D warnings' cargo doc --locked --no-deps --all-features
  python ci/surface.py
}

job_cpu() {
  export CUDA_VISIBLE_DEVICES='' HIP_VISIBLE_DEVICES=-1
  cargo test --locked
  ignored_tests --test abi
  cargo run --locked --example moe
  python_tests
}

# Usage: with_pytorch NAME REQUIREMENT. The other packages keep their pinned versions.
with_pytorch() {
  export CUDA_VISIBLE_DEVICES='' HIP_VISIBLE_DEVICES=-1
  python -m venv --clear "target/$1"
  # shellcheck source=/dev/null
  source "target/$1/bin/activate"
  grep -E '^(flatbuffers|jax|megatron-core|numpy|pytest|transformers)==' ci/requirements.txt |
    pip_install "$2" dist/*.whl --requirement /dev/stdin
  python -c 'import torch; print(torch.__version__)'
  python_tests
}

job_torch-oldest() { with_pytorch torch-oldest "torch==$(grep -oP '"torch>=\K[\d.]+' pyproject.toml)"; }
job_torch-newest() { with_pytorch torch-newest torch; }

job_c-api() {
  # The wheel tests the optimised library, which takes minutes to build.
  local tests=(env CARGO_TARGET_DIR=target/c-api CARGO_PROFILE_RELEASE_OPT_LEVEL=0 capi/tests/run.sh)
  "${tests[@]}" cpu
  HIP_PATH=$(hip_headers) ci/with-emulator.sh gfx942 "${tests[@]}" hip
}

# It needs no GPU kernels. Clippy lints it as it compiles it, so that candle is built only once.
job_candle() {
  GROUPMM_CUDA_ARCHS=none GROUPMM_HIP_ARCHS=none RUSTC_WORKSPACE_WRAPPER=clippy-driver \
    cargo run --locked --manifest-path examples/candle/Cargo.toml --target-dir target/candle
}

job_packages() {
  ci/packages.sh
}

# What `cuda-compiled` and `hip-compiled` can check with only the default run's architectures.
job_kernels() {
  has_kernels sm90 sm100 gfx942
  python bench/disassembly.py target/debug/groupmm
  for card in _h100 _H100 _b200 _MI300X; do ignored_tests --lib $card; done
}

job_fuzz-compiled() {
  GROUPMM_CUDA_ARCHS=none GROUPMM_HIP_ARCHS=none \
    cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir target/candle -- -D warnings
}

job_cuda-compiled() {
  has_kernels sm80 sm90 sm100 sm120
  # Even unpacked, the wheel is under 40 MiB.
  (($(du --summarize --block-size=1M .venv/lib/*/site-packages/groupmm | cut -f 1) < 40))
  ignored_tests --lib select::tests::nvidia
  from_conda_forge cuda-cuobjdump=13.0
  from_conda_forge cuda-nvdisasm=13.0
  PATH=$PWD/target/conda/cuda-cuobjdump/bin:$PWD/target/conda/cuda-nvdisasm/bin:$PATH \
    ci/cuda-builds.sh inspect
}

job_hip-compiled() {
  has_kernels gfx90a gfx942 gfx950
  python bench/disassembly.py target/debug/groupmm
  ignored_tests --lib select::tests::amd
}

interpret() {
  ignored_tests --test cli "$1"
  OMP_NUM_THREADS=1 ci/with-emulator.sh "$1" pytest --quiet -p no:cacheprovider -k rocm
}

job_hip-gfx90a() { interpret gfx90a; }
job_hip-gfx942() { interpret gfx942; }
job_hip-gfx950() { interpret gfx950; }

# Usage: behind_real_hip VERSION ARCH ARGUMENTS..., where the arguments are the command's.
behind_real_hip() {
  fetch_for_tests hip-runtimes
  GROUPMM_BACKEND=ck ci/with-emulator.sh --hip="$1" "$2" target/debug/groupmm "${@:3}"
}

job_hip-7-gfx942() { behind_real_hip 7 gfx942 check --quick; }
job_hip-7-gfx950() { behind_real_hip 7 gfx950 check --quick; }

job_hip-6-gfx942() {
  behind_real_hip 6 gfx942 check --quick
  behind_real_hip 6 gfx950 devices | grep 'MI350 (gfx950) needs HIP 7'
}

# Usage: with_clang VERSION ARGUMENTS..., where the arguments are those of bench/disassembly.py. The
# build takes the compiler for an installed ROCm's, whose bundles may be compressed by default.
with_clang() {
  fetch_for_tests hip-compilers
  export OFFLOAD_BUNDLER_COMPRESS=1
  ROCM_PATH=$test_toolchains/hip-compilers/clang-$1 GROUPMM_CUDA_ARCHS=none \
    cargo build --locked --target-dir "target/clang-$1"
  python bench/disassembly.py "target/clang-$1/debug/groupmm" "${@:2}"
}

job_hip-clang-23() { with_clang 23; }
job_hip-clang-24() { with_clang 24 --baseline target/debug/groupmm; }

job_hip-loading() {
  cargo test --locked --test cli -- --ignored --skip gfx90a --skip gfx942 --skip gfx950
  HIP_PATH=$(hip_headers) ci/with-emulator.sh gfx942 \
    cargo run --locked --no-default-features --features hip-runtime-sys --example hip
  # AMD's own runtime. The shim gets this far only once it has found every symbol.
  from_conda_forge hip-runtime-amd=6.3.3
  HIP_VISIBLE_DEVICES=-1 LD_LIBRARY_PATH=target/conda/hip-runtime-amd/lib \
    target/debug/groupmm devices | grep 'the HIP runtime shows no GPU'
}

job_emulator() {
  cargo test --locked --package groupmm-emulator
}

# Naming the backend makes it a failure to find no GPU.
on_gpu() {
  export GROUPMM_BACKEND=$1
  groupmm check
  groupmm check --stress 60
  pytest --quiet
  HIP_PATH=$(hip_headers) capi/tests/run.sh "$1"
}

job_cuda-gpu() { on_gpu cuda; }
job_hip-gpu() { on_gpu hip; }

job_cuda-stand-ins() {
  ci/cuda-builds.sh run
}

job_hip-mutants() {
  ci/mutants.sh
}

job_fuzz() {
  ci/fuzz.sh
}

# Usage: ignored_tests CARGO-ARGUMENTS... Unlike cargo, it fails if a filter matches no test.
ignored_tests() {
  cargo test --locked "$@" -- --ignored |
    awk '{ print } /^test result: ok. [1-9]/ { ran = 1 } END { exit !ran }'
}

# Other jobs share the cores, and PyTorch's idle threads would spin on them.
python_tests() {
  OMP_NUM_THREADS=1 pytest --quiet -p no:cacheprovider
}

# Python compiles a module when it is first imported, and most of PyTorch's never are.
pip_install() {
  pip install --quiet --disable-pip-version-check --no-compile "$@"
}

has_kernels() {
  local listing
  listing=$(target/debug/groupmm kernels)
  for architecture; do
    grep --count --word-regexp "$architecture" <<< "$listing"
  done
}

# Other jobs may be fetching the same part.
fetch_for_tests() {
  flock "ci/$1-toolchain.txt" ci/fetch-toolchain.sh "$1"
}

# Usage: from_conda_forge NAME=VERSION. It goes into target/conda/NAME.
from_conda_forge() {
  local prefix=$PWD/target/conda/${1%%=*}
  [[ -d $prefix/bin ]] || micromamba create -yq -p "$prefix" -c conda-forge "$1"
}
