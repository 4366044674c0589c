#!/usr/bin/env bash
# Usage: ci/kfd-topology.sh gfx90a|gfx942|gfx950 FOLDER
#
# Describes a CPU and one GPU, as the kernel's driver does in /sys/class/kfd/kfd/topology. ROCr reads
# that in its software-model mode.
set -euo pipefail
cd "$2"

cus=${GROUPMM_EMULATOR_CUS:-4} xcds=${GROUPMM_EMULATOR_XCDS:-2} lds_kib=64
case $1 in
  gfx90a) version=90010 device=0x740f xcds=1 ;;
  gfx942) version=90402 device=0x74a1 ;;
  gfx950) version=90500 device=0x75a0 lds_kib=160 ;;
esac
if ((cus % xcds)); then
  echo "$0: GROUPMM_EMULATOR_CUS is $cus, but must be a multiple of the $xcds XCDs" >&2
  exit 2
fi

# Usage: properties FOLDER [NAME VALUE]...
properties() {
  mkdir -p "$1"
  printf '%s %d\n' "${@:2}" > "$1/properties"
}

echo 1 > generation_id
printf '%s 0\n' platform_oem platform_id platform_rev > system_properties

properties nodes/0 cpu_cores_count 1 simd_count 0 mem_banks_count 1 io_links_count 1
properties nodes/0/mem_banks/0 heap_type 0 size_in_bytes $((64 << 30))
properties nodes/0/io_links/0 type 2 node_from 0 node_to 1 weight 20 flags 1
echo 0 > nodes/0/gpu_id

# The capabilities are AQL doorbells, ECC in SRAM, and SVM, without which no host memory can be
# registered in this mode.
properties nodes/1 cpu_cores_count 0 simd_count $((4 * cus)) mem_banks_count 1 io_links_count 1 \
  caches_count 2 gfx_target_version "$version" vendor_id 0x1002 device_id "$device" drm_render_minor 128 \
  num_xcc "$xcds" array_count "$xcds" simd_arrays_per_engine 1 cu_per_simd_array $((cus / xcds)) \
  simd_per_cu 4 max_waves_per_simd 8 wave_front_size 64 max_slots_scratch_cu 32 \
  lds_size_in_kb $lds_kib num_cp_queues 24 max_engine_clk_fcompute 2100 fw_version 177 \
  capability $((2 << 12 | 1 << 26 | 1 << 27))
# The host can reach all of the GPU's memory, as on these cards.
properties nodes/1/mem_banks/0 heap_type 1 size_in_bytes $((64 << 30)) width 8192 mem_clk_max 1300
properties nodes/1/caches/0 level 1 size 32 cache_line_size 128 type 9
properties nodes/1/caches/1 level 2 size 4096 cache_line_size 128 type 9
properties nodes/1/io_links/0 type 2 node_from 1 node_to 0 weight 20 flags 1
echo 2 > nodes/1/gpu_id
