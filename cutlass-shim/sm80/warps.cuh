// Which of a tile's sums each thread holds.
#pragma once

#include "warp.cuh"

namespace groupmm::sm80 {

// Hidden from the compiler, which would otherwise work out all that follows from it once, and hold
// that in registers throughout the kernel.
__device__ __forceinline__ unsigned thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// A value on which a warp's lanes agree. Once ptxas knows that, it keeps what follows from it in
// uniform registers, which an address can add for free.
__device__ __forceinline__ int uniform(int value) { return __reduce_max_sync(kAllLanes, value); }

// A warp has four strips of 16 rows. The warps take strips in turn, so a short tile shortens the
// work of all.
template <class Row>
struct Warps {
  static constexpr int kStripRows = 16, kStrips = 4, kBlockCols = 8;
  static constexpr int kDown = Row::kRows / (kStrips * kStripRows);
  static constexpr int kAcross = Row::kThreads / kWarpSize / kDown;
  static constexpr int kBlocks = Row::kCols / kAcross / kBlockCols;
  static constexpr int kRowStep = kDown * kStripRows;

  // In each strip and block, a thread has two neighbouring columns of two rows that are 8 apart.
  using Sums = float[kStrips][kBlocks][2][2];

  const unsigned thread = thread_index();
  const int lane = thread % kWarpSize;
  const int first_row = thread / kWarpSize / kAcross * kStripRows;
  const int first_col = thread / kWarpSize % kAcross * kBlocks * kBlockCols;

  __device__ int row(int strip, int half) const {
    return first_row + lane / 4 + strip * kRowStep + half * 8;
  }
  __device__ int col(int block) const { return first_col + lane % 4 * 2 + block * kBlockCols; }
};

}  // namespace groupmm::sm80
