// The Hopper kernels' arguments. All but the input type and layouts are chosen at run time.
#pragma once

#include "tensor_map.cuh"

namespace groupmm::sm90 {

// The operand that has a row index, if any.
enum class Gather { kNone, kA, kB };

// What a thread copies of it at a time.
constexpr int kChunkBytes = 16, kChunk = kChunkBytes / sizeof(uint16_t);

inline gmm_operand_rule gathered_rule(gmm_layout layout) { return {layout, kChunk, UINT32_MAX}; }

// Its rows are 16-bit, and contiguous.
struct Gathered {
  const uint16_t* data;
  const int32_t* index;
  uint32_t row_bytes;

  __device__ const char* at(uint32_t row, int col) const {
    return reinterpret_cast<const char*>(data + col) + uint64_t(row) * row_bytes;
  }
};

struct Params {
  MappedOperand a, b, d;
  TileScheduler tiles;
  Output output;
  // If not 0, B has this many gate columns and then as many up columns. A CTA loads a box of each.
  int gate_cols;
  int cta_gate_cols;         // the same, but the first CTA has only gates, and the second only ups
  bool claims_ahead;         // see `run_scheduler_warp` in scheduler.cuh
  bool has_lists;            // see map_prefetch.cuh
  bool masks_k;              // see k_residue.cuh
  bool splits_narrow_tiles;  // see `split_n_across_ctas` in scheduler.cuh
  bool d_uses_tma;           // otherwise `output.d` is written element by element
  Gathered gathered;         // it takes the place of `a` or `b`
  // With extra K, a tile's K has that after this much of `a` and `b`, which ends a k-block.
  int own_k;
  MappedOperand extra_a, extra_b;
};

// How a kernel stores D.
struct StoreConfig {
  int box_outer;   // 0 if it needs no tensor map
  int m_multiple;  // of a tile's M, where the map can clip it
  bool tma_only_for_16_bit_store = false;
};

// Whether D has a 16-bit type, and is only written.
inline bool is_16_bit_store(const gmm_gemm& gemm) {
  return bytes_of(gemm.d.format.element) == 2 && !gemm.epilogue.accumulate;
}

// Builds the kernel's arguments, and queues any set-up launches.
Params prepare(const Job& job, StoreConfig stores);

}  // namespace groupmm::sm90
