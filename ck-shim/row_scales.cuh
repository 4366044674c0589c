// The scales of an FP8 product that differ between a tile's rows, for one block of its depth.
#pragma once

#include "epilogue.cuh"

namespace groupmm {

// A lane's sums lie in 16 rows of each block. It loads the scale of one, and the wave shares them.
template <class Waves>
class RowScales {
  static_assert(Waves::kCols == GMM_BLOCK, "a tile's columns share one block scale of `b`");

 public:
  RowScales() = default;

  // The tile has depth.
  __device__ __forceinline__ RowScales(const Scales& scales, const Tile& tile, int depth_block)
      : of_b_(scales.of_b_block(tile, depth_block, 0)) {
#pragma unroll
    for (int down = 0; down < Waves::kDown; ++down) {
      const int row = Waves::first_row() + down * Waves::kRowStep + lane() % kBlockSide;
      of_a_[down] = scales.of_a(tile)(min(row, tile.m - 1), depth_block);
    }
  }

  // One for each of this lane's sums in a block of its wave. The whole wave calls it.
  __device__ __forceinline__ BlockSums operator[](int block) const {
    const float own = of_a_[block / Waves::kAcross] * of_b_;
    BlockSums scales;
#pragma unroll
    for (int i = 0; i < kBlockSums; ++i) scales[i] = of_lane(row_in_block(i), own);
    return scales;
  }

 private:
  float of_a_[Waves::kDown], of_b_;
};

}  // namespace groupmm
