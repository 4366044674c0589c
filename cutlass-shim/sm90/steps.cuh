// The order in which a consumer of 16-bit factors waits, multiplies and gives stages back.
#pragma once

#include "pipeline.cuh"

namespace groupmm::sm90 {

using cute::GMMA::ScaleOut;

// Calls `multiply` for each slice of a tile's depth, and waits for them. While the tensor cores are
// busy, it calls `meanwhile` in each step but the last, and `in_last_step` in that one.
//
// A step begins with one slice, which keeps the tensor cores busy while the step before it
// finishes and gives its stage back.
template <class Stages, class Multiply, class Meanwhile, class Last>
__device__ __forceinline__ void run_steps(Stages& stages, int depth, Multiply multiply,
                                          Meanwhile meanwhile, Last in_last_step) {
  const auto issue = [&](int slice, int count, ScaleOut old_sums) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < count; ++i) multiply(slice + i, old_sums);
    cute::warpgroup_commit_batch();
  };

  stages.await();
  issue(0, 1, ScaleOut::Zero);
  int left = depth;
#pragma unroll 1
  for (; left > kBoxSize; left -= kBoxSize) {
    issue(1, kBoxSize / kMmaDepth - 1, ScaleOut::One);
    meanwhile();
    const int finished = stages.slot();
    stages.advance();
    stages.await();
    issue(0, 1, ScaleOut::One);
    cute::warpgroup_wait<1>();
    stages.release(finished);
  }
  // The last step multiplies only the slices that it has. Each is a batch of its own, because a
  // branch inside a batch makes ptxas serialise every wgmma.
#pragma unroll 1
  for (int slice = 1; slice * kMmaDepth < left; ++slice) issue(slice, 1, ScaleOut::One);
  in_last_step();
  cute::warpgroup_wait<0>();
  stages.release(stages.slot());
  stages.advance();
}

}  // namespace groupmm::sm90
