// The K-loop of a 16-bit consumer: the order in which it waits for stages, issues wgmma and
// releases them.
#pragma once

#include "pipeline.cuh"

namespace groupmm::sm90 {

using cute::GMMA::ScaleOut;

// Calls `multiply` for each MMA k-step of a tile, and waits for the results. While the tensor cores
// are busy, it calls `per_k_block` in each k-block but the last, and `in_last_k_block` in that one.
//
// A k-block's first k-step is issued alone. It keeps the tensor cores busy while the previous
// k-block finishes and releases its stage.
template <class Stages, class Multiply, class Meanwhile, class Last>
__device__ __forceinline__ void run_k_loop(Stages& stages, int k, Multiply multiply,
                                           Meanwhile per_k_block, Last in_last_k_block) {
  const auto issue = [&](int k_step, int count, ScaleOut scale_d) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < count; ++i) multiply(k_step + i, scale_d);
    cute::warpgroup_commit_batch();
  };

  stages.wait();
  issue(0, 1, ScaleOut::Zero);
  int left = k;
#pragma unroll 1
  for (; left > kBoxSize; left -= kBoxSize) {
    issue(1, kBoxSize / kMmaK - 1, ScaleOut::One);
    per_k_block();
    const int finished = stages.index();
    stages.advance();
    stages.wait();
    issue(0, 1, ScaleOut::One);
    cute::warpgroup_wait<1>();
    stages.release(finished);
  }
  // The last k-block multiplies only the k-steps that it has. Each is a wgmma group of its own,
  // because a branch inside a group makes ptxas serialise every wgmma.
#pragma unroll 1
  for (int k_step = 1; k_step * kMmaK < left; ++k_step) issue(k_step, 1, ScaleOut::One);
  in_last_k_block();
  cute::warpgroup_wait<0>();
  stages.release(stages.index());
  stages.advance();
}

}  // namespace groupmm::sm90
