#!/usr/bin/env bash
# Shows that the interpreter can fail: each fault of ck_tile that the shim closes is put back in a
# copy of the tree, and a conformance case must then go red.
set -euo pipefail
repository=$(dirname "$(dirname "$(realpath "$0")")")
export CARGO_TARGET_DIR=$repository/target/mutants GROUPMM_BACKEND=ck
export GROUPMM_CUDA_ARCHS=none GROUPMM_HIP_ARCHS=gfx942 GROUPMM_KERNEL=gfx942_bf16_rr_32x128x64_padded
copy=$CARGO_TARGET_DIR/tree
rm -rf "$copy" && mkdir -p "$copy"
git -C "$repository" ls-files -z | tar -C "$repository" --null -T - -c | tar -C "$copy" -x
cd "$copy"
# One tuned kernel is enough, and much quicker to build.
sed -i '/^ *instance<Config</{/ rr, 32,/!d}' ck-shim/cdna/kernels.cuh

# Its status is 1 if a case fails. One that cannot be built must not count as that.
check() {
  cargo build --quiet --locked --bin groupmm || exit
  "$repository/ci/with-emulator.sh" gfx942 "$CARGO_TARGET_DIR/debug/groupmm" check --quick "$@"
}

# Usage: mutate NAME CASE FILE SED-SCRIPT. A fault of size must leave a small case passing.
mutate() {
  sed -i.original "$4" "$3"
  if cmp --quiet "$3" "$3.original"; then
    echo "$1: the mutation no longer applies to $3" >&2
    exit 1
  fi
  local report
  if report=$(check "$2" 2>&1) || ! grep --quiet "^FAILED $2" <<< "$report"; then
    printf '%s\n%s: %s did not fail\n' "$report" "$1" "$2" >&2
    exit 1
  fi
  [[ $2 != over_4_gib ]] || check few_sms > /dev/null
  echo "without $1: $(grep --max-count 1 -E 'race|^FAILED' <<< "$report" | cut -c -200)"
  mv "$3.original" "$3" && touch "$3"
}

check few_sms one_rounding over_4_gib
mutate "the barrier between tiles" few_sms ck-shim/tile_scheduler.cuh '/__syncthreads/d'
mutate "the bf16 rounding flag" one_rounding ck-shim/numbers.cuh '/define CK_TILE_USE_LLVM_BUILTIN_BF16/d'
mutate "the 2 GiB split of M" over_4_gib ck-shim/cdna/gemm.cuh \
  's/\(params.a.of<const Input>(tile)\).from(tile.row, 0)/\1/
   s/nullptr, *tile.m,/nullptr, tile.row + tile.m,/
   s/MakeGemmTileWindows(operands, 0, 0)/MakeGemmTileWindows(operands, tile.row, 0)/'
mutate "the 2 GiB split of K" over_4_gib ck-shim/cdna/sliding_view.cuh \
  's/p_data_ += \(.*\);/p_data_ += int((k_block_ + 1) * (\1) % (1 << 30) - k_block_ * (\1) % (1 << 30));/'
