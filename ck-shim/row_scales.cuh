// The FP8 scales of a tile's rows, for one scale block along K: each row's scale of `a`, times the
// block scale of `b` if there is one.
#pragma once

#include "epilogue.cuh"

namespace groupmm {

// A lane's accumulators lie in 16 rows of each MFMA tile. Each lane loads the scale of one row, and
// gets the others by shuffles.
template <class Waves>
class RowScales {
  static_assert(Waves::kBlockN == GMM_BLOCK, "a tile's columns share one mfma scale of `b`");

 public:
  RowScales() = default;

  // `tile.k` must not be 0.
  __device__ __forceinline__ RowScales(const Scales& scales, const Tile& tile, int scale_block)
      : of_b_(scales.of_b_block(tile, scale_block, 0)) {
#pragma unroll
    for (int repeat = 0; repeat < Waves::kRepeatsM; ++repeat) {
      const int row = Waves::first_row() + repeat * Waves::kRepeatStrideM + lane() % kMfmaSize;
      of_a_[repeat] = scales.of_a(tile)(min(row, tile.m - 1), scale_block);
    }
  }

  // A scale for each of this lane's accumulators in an MFMA tile. The whole wave must call it.
  __device__ __forceinline__ MfmaAccumulators operator[](int mfma) const {
    const float own = of_a_[mfma / Waves::kRepeatsN] * of_b_;
    MfmaAccumulators scales;
#pragma unroll
    for (int i = 0; i < kMfmaAccumulators; ++i) scales[i] = of_lane(row_in_mfma_tile(i), own);
    return scales;
  }

 private:
  float of_a_[Waves::kRepeatsM], of_b_;
};

}  // namespace groupmm
