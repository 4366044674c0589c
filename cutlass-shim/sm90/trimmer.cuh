// Ragged depth along a unit stride. A box must then start on 16 bytes, and no tensor map can clip
// it at a group's end, so other groups' values arrive with it. One warp of each block stands
// between the loader and the consumers and zeroes them, in both operands, since 0 * NaN is NaN.
#pragma once

#include "scheduler.cuh"

namespace groupmm::sm90 {

template <Major kMajor>
__device__ inline void zero_depths(Box* boxes, int count, int from, int to) {
  for (int line = lane(); line < count * kBoxSize; line += kWarpSize) {
    Box& box = boxes[line / kBoxSize];
    const int i = line % kBoxSize;
#pragma unroll 1
    for (int k = from; k < to; ++k) {
      (kMajor == Major::K ? box.at<uint16_t>(i, 2 * k) : box.at<uint16_t>(k, 2 * i)) = 0;
    }
  }
}

template <Major kMajorA, Major kMajorB>
__device__ __forceinline__ void run_trimmer(const Params& params, Shared& shared) {
  TileReader tiles(params);
  StageRing ring;
  for (Tile tile; tiles.next(shared, tile);) {
    for (int k = 0; k < tile.k; k += kBoxSize, ring.advance()) {
      Stage& stage = shared.stages[ring.slot];
      const auto zero = [&](int from, int to) {
        if (from == to) return;
        zero_depths<kMajorA>(stage.a, row_boxes(tile), from, to);
        zero_depths<kMajorB>(stage.b, col_boxes(tile), from, to);
        cute::tma_store_fence();  // wgmma reads through the async proxy
      };
      shared.untrimmed[ring.slot].wait(ring.phase);
      if (k == 0) zero(0, tile.lead);
      // The consumers stop at the first whole MMA past the end.
      const int left = tile.k - k;
      if (left < kBoxSize) zero(left, round_up(left, kMmaDepth));
      __syncwarp();
      if (lane() == 0) shared.full[ring.slot].arrive();
    }
  }
}

}  // namespace groupmm::sm90
