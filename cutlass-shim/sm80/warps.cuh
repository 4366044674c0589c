// Which of a tile's sums each thread holds.
#pragma once

#include "warp.cuh"

namespace groupmm::sm80 {

// A value on which a warp's lanes agree. Once ptxas knows that, it keeps what follows from it in
// uniform registers, which an address can add for free.
__device__ __forceinline__ int uniform(int value) { return __reduce_max_sync(kAllLanes, value); }

// The warps take strips of 16 rows in turn, so a short tile shortens the work of all.
template <class Config>
struct Warps {
  static constexpr int kStripRows = 16, kBlockCols = 8;
  static constexpr int kRowStep = Config::kWarpsDown * kStripRows,
                       kStrips = Config::kBlockM / kRowStep;
  static constexpr int kCols = Config::kBlockN / Config::kWarpsAcross, kBlocks = kCols / kBlockCols;
  static constexpr int kDepth = Config::kBlockK / Config::kWarpsDeep;

  // In each strip and block, a thread has two neighbouring columns of two rows that are 8 apart.
  using Sums = float[kStrips][kBlocks][2][2];

  const unsigned thread = thread_index(), warp = thread / kWarpSize;
  const int lane = thread % kWarpSize;
  const int first_col = warp % Config::kWarpsAcross * kCols;
  const int first_row = warp / Config::kWarpsAcross % Config::kWarpsDown * kStripRows;
  const int part =
      warp / Config::kWarpsAcross / Config::kWarpsDown % Config::kWarpsDeep;  // of each step

  __device__ int row(int strip, int half) const {
    return first_row + lane / 4 + strip * kRowStep + half * 8;
  }
  __device__ int col(int block) const { return first_col + lane % 4 * 2 + block * kBlockCols; }
};

}  // namespace groupmm::sm80
