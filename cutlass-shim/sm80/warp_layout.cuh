// How a CTA's warps are laid over its tile, and which accumulators each thread holds.
#pragma once

#include "warp.cuh"

namespace groupmm::sm80 {

// Tells ptxas that a value is the same in all lanes. It then keeps what is derived from it in
// uniform registers, which an address can add for free.
__device__ __forceinline__ int uniform(int value) { return __reduce_max_sync(kAllLanes, value); }

// The warps interleave along M, 16 rows at a time, so a tile with few rows saves work in all of
// them.
template <class Config>
struct WarpLayout {
  static constexpr int kMmaM = 16, kMmaN = 8;
  static constexpr int kTiledMmaM = Config::kWarpsM * kMmaM, kMmasM = Config::kBlockM / kTiledMmaM;
  static constexpr int kWarpN = Config::kBlockN / Config::kWarpsN, kMmasN = kWarpN / kMmaN;
  static constexpr int kWarpK = Config::kBlockK / Config::kWarpsK;

  // Of each 16 x 8 MMA, a thread holds two neighbouring columns of two rows that are 8 apart.
  using Accumulators = float[kMmasM][kMmasN][2][2];

  const unsigned thread = thread_index(), warp = thread / kWarpSize;
  const int lane = thread % kWarpSize;
  const int first_col = warp % Config::kWarpsN * kWarpN;
  const int first_row = warp / Config::kWarpsN % Config::kWarpsM * kMmaM;
  const int k_slice = warp / Config::kWarpsN / Config::kWarpsM %
                      Config::kWarpsK;  // The warp's slice of each k-block, with sliced-K.

  __device__ int row(int mma_m, int half) const {
    return first_row + lane / 4 + mma_m * kTiledMmaM + half * 8;
  }
  __device__ int col(int mma_n) const { return first_col + lane % 4 * 2 + mma_n * kMmaN; }
};

}  // namespace groupmm::sm80
