// The scales of a consumer thread's rows, step by step.
#pragma once

#include "pieces.cuh"
#include "scales.cuh"

namespace groupmm::sm90::fp8 {

static_assert(kStepDepth == GMM_BLOCK && kBlockCols == GMM_BLOCK, "`b` has one scale in a stage");

// The block scale of `b` for this block's columns in the first step.
__device__ inline const float* first_of_block(const Scales& scales, const Tile& tile) {
  return &scales.of_b(tile)(0, unsigned(tile.col + block_col()) / GMM_BLOCK);
}

// With block scales, the four lanes that have the same rows read a step each, four steps ahead, so
// that a row's scales cross from the cache together. Others are read once.
template <bool kHasBlocks>
class StepScales {
 public:
  // The tile has some depth. `second_row` is where this consumer's second piece begins after its
  // first.
  __device__ __forceinline__ StepScales(const Scales& scales, const Tile& tile, int first_row,
                                        int second_row)
      : given_(scales.given), second_row_(second_row) {
    const Seat seat;
    const int row = first_row + seat.warp_row + seat.lane / 4;
    const int step = kHasBlocks ? seat.lane % kSteps : 0;
    rows_left_ = tile.m - row;
    of_rows_ = &scales.of_a(tile)(row, step);
    if (kHasBlocks) of_block_ = first_of_block(scales, tile) + step * given_.b.row_stride;
    read(tile.k);
  }

  // Gives a piece's scales in a step, from which on there is so much depth left. The branches keep
  // a read from being waited for before it is needed.
  __device__ __forceinline__ void get(int piece, int step, int depth_left, float (&factors)[2]) {
    const bool renews = kHasBlocks && piece == 0 && step % kSteps == 0;
    if (renews) {
#pragma unroll
      for (int i = 0; i < 2 * kPieces; ++i) products_[i] = of_a_[i] * of_b_;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int i = 2 * piece + r;
      factors[r] = kHasBlocks ? __shfl_sync(kAllLanes, products_[i], step, kSteps) : of_a_[i];
    }
    if (renews) {
      of_rows_ += kSteps * given_.a.col_stride;
      of_block_ += kSteps * given_.b.row_stride;
      read(depth_left - kSteps * kStepDepth);
    }
  }

 private:
  static constexpr int kSteps = 4;

  __device__ __forceinline__ static void read_if(bool is_there, const float* from, float& to) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.f32 %0, [%1]; }"
                 : "+f"(to)
                 : "l"(from), "r"(int(is_there)));
  }

  // What lies past the tile's rows or its depth keeps an old scale, which nothing stored meets.
  __device__ __forceinline__ void read(int depth_left) {
    const bool has_step = !kHasBlocks || int(Seat().lane % kSteps * kStepDepth) < depth_left;
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      const int row = i / 2 * second_row_ + i % 2 * 8;
      read_if(has_step && row < rows_left_, of_rows_ + row * given_.a.row_stride, of_a_[i]);
    }
    if (kHasBlocks) read_if(has_step, of_block_, of_b_);
  }

  const gmm_scales& given_;
  const int second_row_;
  int rows_left_;
  const float *of_rows_, *of_block_;
  float of_a_[2 * kPieces] = {}, of_b_ = 0, products_[2 * kPieces] = {};
};

// Called by a whole warp well ahead of the consumers, so that their first reads are short.
__device__ inline void prefetch_scales(const Scales& scales, const Tile& tile) {
  if (tile.k == 0 || block_col() >= tile.n) return;
  if (scales.given.scaling == GMM_PER_BLOCK) prefetch_to_l2(first_of_block(scales, tile));
#pragma unroll 1
  for (int row = lane(); row < tile.m; row += kWarpSize) prefetch_to_l2(&scales.of_a(tile)(row, 0));
}

}  // namespace groupmm::sm90::fp8
