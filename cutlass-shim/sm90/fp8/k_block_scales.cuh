// The scales of a consumer thread's rows, for each k-block.
#pragma once

#include "scales.cuh"
#include "subtiles.cuh"

namespace groupmm::sm90::fp8 {

static_assert(kBlockK == GMM_BLOCK && kCtaN == GMM_BLOCK, "B has one scale in a stage");

// The block scale of B for this CTA's columns in a k-block.
__device__ inline const char* block_scale_address(const Scales& scales, const Tile& tile,
                                                  int k_block) {
  return scales.b_address(tile.group, k_block, unsigned(tile.col + cta_col()) / GMM_BLOCK);
}

// With block scales, the four lanes that hold the same rows load one k-block's scales each, four
// k-blocks ahead, so that a row's loads are coalesced. Other scales are loaded once.
template <bool kHasBlockScales>
class KBlockScales {
 public:
  // K must not be 0. `second_row` is the distance between this consumer's two sub-tiles.
  __device__ __forceinline__ KBlockScales(const Scales& scales, const Tile& tile, int first_row,
                                          int second_row)
      : scales_(scales), second_row_(second_row) {
    const ThreadPosition position;
    const int row = first_row + position.warp_row + position.lane / 4;
    const int k_block = kHasBlockScales ? position.lane % kPrefetchKBlocks : 0;
    rows_left_ = tile.m - row;
    of_rows_ = &scales.of_a(tile)(row, k_block);
    if (kHasBlockScales) of_block_ = block_scale_address(scales, tile, k_block);
    read(tile.k);
  }

  // Gives a sub-tile's scales for a k-block, at whose start `k_left` of K remains. The branches
  // keep the thread from waiting for a load before it needs the value.
  __device__ __forceinline__ void get(int subtile, int k_block, int k_left,
                                      float (&row_scales)[2]) {
    const bool renews = kHasBlockScales && subtile == 0 && k_block % kPrefetchKBlocks == 0;
    if (renews) {
      const float of_b = scale_in_word(scales_.b_dtype, word_of_b_, uintptr_t(of_block_));
#pragma unroll
      for (int i = 0; i < 2 * kSubtiles; ++i) combined_[i] = of_a_[i] * of_b;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int i = 2 * subtile + r;
      row_scales[r] = kHasBlockScales
                          ? __shfl_sync(kAllLanes, combined_[i], k_block, kPrefetchKBlocks)
                          : of_a_[i];
    }
    if (renews) {
      of_rows_ += kPrefetchKBlocks * scales_.a.col_stride;
      of_block_ += kPrefetchKBlocks * scales_.b_row_bytes;
      read(k_left - kPrefetchKBlocks * kBlockK);
    }
  }

 private:
  static constexpr int kPrefetchKBlocks = 4;

  __device__ __forceinline__ static void read_if(bool is_there, const float* from, float& to) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.f32 %0, [%1]; }"
                 : "+f"(to)
                 : "l"(from), "r"(int(is_there)));
  }

  // Past the tile's M or K a stale scale is kept, which affects nothing that is stored.
  __device__ __forceinline__ void read(int k_left) {
    const bool has_k_block =
        !kHasBlockScales || int(ThreadPosition().lane % kPrefetchKBlocks * kBlockK) < k_left;
#pragma unroll
    for (int i = 0; i < 2 * kSubtiles; ++i) {
      const int row = i / 2 * second_row_ + i % 2 * 8;
      read_if(has_k_block && row < rows_left_, of_rows_ + row * scales_.a.row_stride, of_a_[i]);
    }
    if (kHasBlockScales) read_if(has_k_block, word_of(of_block_), word_of_b_);
  }

  const Scales& scales_;
  const int second_row_;
  int rows_left_;
  const float* of_rows_;
  const char* of_block_;
  float of_a_[2 * kSubtiles] = {}, word_of_b_ = 0, combined_[2 * kSubtiles] = {};
};

// A whole warp calls it well ahead of the consumers, so that their first loads hit L2.
__device__ inline void prefetch_scales(const Scales& scales, const Tile& tile) {
  if (tile.k == 0 || cta_col() >= tile.n) return;
  if (scales.scaling == Scaling::kBlock) prefetch_to_l2(block_scale_address(scales, tile, 0));
#pragma unroll 1
  for (int row = lane(); row < tile.m; row += kWarpSize) prefetch_to_l2(&scales.of_a(tile)(row, 0));
}

}  // namespace groupmm::sm90::fp8
