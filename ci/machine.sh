# shellcheck shell=bash
# What this machine has, as the build sees it.

# shellcheck disable=SC2034
toolchains=$(realpath -m "${GROUPMM_TOOLCHAIN_DIR:-${XDG_CACHE_HOME:-${HOME:-}/.cache}/groupmm/toolchain}")
# shellcheck disable=SC2034
manylinux_cxx=$toolchains/manylinux/conda/bin/x86_64-conda-linux-gnu-g++
# Those that only some tests need. The build watches the other folder, and would start again.
# shellcheck disable=SC2034
test_toolchains=$(realpath -m "${BASH_SOURCE[0]}/../../target/toolchain")
rocm=${ROCM_PATH:-/opt/rocm}

has_nvidia_gpu() {
  nvidia-smi --list-gpus &> /dev/null
}

has_hopper() {
  [[ $(nvidia-smi --query-gpu=compute_cap --format=csv,noheader --id=0 2> /dev/null) == 9.0 ]]
}

# One of gfx90a, gfx942 and gfx950. A desktop's integrated GPU does not count.
has_amd_gpu() {
  grep -qsxE 'gfx_target_version 90(010|402|500)' /sys/class/kfd/kfd/topology/nodes/*/properties
}

# 6.4 or later.
has_rocm() {
  local header=$rocm/include/hip/hip_version.h
  [[ -e $header ]] &&
    awk '$2 == "HIP_VERSION_MAJOR" { v += 100 * $3 } $2 == "HIP_VERSION_MINOR" { v += $3 }
      END { exit v < 604 }' "$header"
}

# For hip-runtime-sys, which does not build without them.
hip_headers() {
  if has_rocm; then echo "$rocm"; else echo "$toolchains/hip/usr"; fi
}
