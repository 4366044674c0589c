// How the FP8 kernel's two consumers share a CTA's tile.
//
// Unlike the 16-bit kernels, it does not swap A and B. Each row has a scale for each k-block, and
// with the rows on wgmma's M a thread holds 2 of every 64, not 16. Every 128 rows are a sub-tile.
// The consumers take 64 rows of it each or, if it has no more than 64, half of the columns each.
#pragma once

#include "../pipeline.cuh"

namespace groupmm::sm90::fp8 {

constexpr int kSubtiles = kRowBoxes / kConsumers, kBlockK = kBlockKOf<e4m3>, kWarpRows = 16;

// wgmma's layout: `values[4 * i + 2 * r + c]` is row `16 * warp + lane / 4 + 8 * r` and column `8 *
// i + 2 * (lane % 4) + c`. A part of 64 columns uses the first half.
struct SubtileAccumulators {
  static constexpr int kCount = kBoxSize * kCtaN / kWarpgroupSize;
  float values[kCount];
};

using TileAccumulators = SubtileAccumulators[kSubtiles];

// A thread's position in its warpgroup. The compiler cannot hoist what is derived from this out of
// a loop, where it would hold registers that the accumulators need.
struct ThreadPosition {
  unsigned lane, warp_row;

  __device__ ThreadPosition() {
    const unsigned thread = thread_index();
    lane = thread % kWarpSize;
    warp_row = thread % kWarpgroupSize / kWarpSize * kWarpRows;
  }
};

__device__ inline bool has_second_subtile(const Tile& tile) {
  return tile.m > kConsumers * kBoxSize;
}

// One consumer's part of a sub-tile, relative to the CTA's tile.
struct Subtile {
  int row, col, cols;  // it has no columns if the tile ends before it

  __device__ Subtile(int index, int tile_rows, int consumer) {
    const int first = index * kConsumers * kBoxSize, rows = tile_rows - first;
    const bool is_wide = rows > kBoxSize;
    row = first + (is_wide ? consumer * kBoxSize : 0);
    col = is_wide ? 0 : consumer * kBoxSize;
    cols = is_wide ? kCtaN : rows > 0 ? kBoxSize : 0;
  }
};

}  // namespace groupmm::sm90::fp8
