// K-residue masking, for ragged K in a K-major operand. A TMA box must then start on 16 bytes, and
// no tensor map can clip it at a group's end, so other groups' values arrive with it. One warp of
// each CTA zeroes them before the consumers see the stage, in both operands, since 0 * NaN is NaN.
#pragma once

#include "scheduler.cuh"

namespace groupmm::sm90 {

template <Major kMajor>
__device__ inline void zero_k_range(Box* boxes, int count, int from, int to) {
  for (int mn = lane(); mn < count * kBoxSize; mn += kWarpSize) {
    Box& box = boxes[mn / kBoxSize];
    const int i = mn % kBoxSize;
#pragma unroll 1
    for (int k = from; k < to; ++k) {
      (kMajor == Major::K ? box.at<uint16_t>(i, 2 * k) : box.at<uint16_t>(k, 2 * i)) = 0;
    }
  }
}

template <Major kMajorA, Major kMajorB>
__device__ __forceinline__ void run_residue_warp(const Params& params, SharedStorage& shared) {
  TileReader tiles(params);
  StageState pipe;
  for (Tile tile; tiles.next(shared, tile);) {
    for (int k = 0; k < tile.k; k += kBoxSize, pipe.advance()) {
      Stage& stage = shared.stages[pipe.index];
      const auto zero = [&](int from, int to) {
        if (from == to) return;
        zero_k_range<kMajorA>(stage.a, row_boxes(tile), from, to);
        zero_k_range<kMajorB>(stage.b, col_boxes(tile), from, to);
        cute::tma_store_fence();  // wgmma reads through the async proxy
      };
      shared.full_before_mask[pipe.index].wait(pipe.phase);
      if (k == 0) zero(0, tile.align_skip);
      // The consumers stop after the MMA k-step in which K ends.
      const int left = tile.k - k;
      if (left < kBoxSize) zero(left, round_up(left, kMmaK));
      __syncwarp();
      if (lane() == 0) shared.full[pipe.index].arrive();
    }
  }
}

}  // namespace groupmm::sm90
