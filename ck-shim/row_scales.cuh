// The FP8 scales of a tile's rows of `a`, for one scale block along K.
#pragma once

#include "epilogue.cuh"

namespace groupmm {

// A lane's accumulators lie in 16 rows of each MFMA tile. Each lane loads the scale of one row, and
// gets the others by shuffles.
template <class Waves>
class RowScales {
 public:
  RowScales() = default;

  // `tile.k` must not be 0.
  __device__ __forceinline__ RowScales(const Scales& scales, const Tile& tile, int scale_block) {
#pragma unroll
    for (int repeat = 0; repeat < Waves::kRepeatsM; ++repeat) {
      const int row = Waves::first_row() + repeat * Waves::kRepeatStrideM + lane() % kMfmaSize;
      of_a_[repeat] = scales.of_a(tile)(min(row, tile.m - 1), scale_block);
    }
  }

  // A scale for each of this lane's accumulators in an MFMA tile. The whole wave must call it.
  __device__ __forceinline__ MfmaAccumulators operator[](int mfma) const {
    const float own = of_a_[mfma / Waves::kRepeatsN];
    MfmaAccumulators scales;
#pragma unroll
    for (int i = 0; i < kMfmaAccumulators; ++i) scales[i] = of_lane(row_in_mfma_tile(i), own);
    return scales;
  }

 private:
  float of_a_[Waves::kRepeatsM];
};

}  // namespace groupmm
