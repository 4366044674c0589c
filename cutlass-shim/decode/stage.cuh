// One pipeline stage: a k-block of both operands in shared memory.
#pragma once

#include "../sm80/smem_tile.cuh"

namespace groupmm::decode {

using sm80::SmemTile;
using sm80::WarpLayout;

// A, which is always K-major, and after it B.
template <class Config, bool kKMajor>
struct Stage {
  using A = SmemTile<typename Config::Input, Config::kBlockM, Config::kBlockK, true>;
  using B = SmemTile<typename Config::Input, Config::kBlockN, Config::kBlockK, kKMajor>;
  static constexpr int kBytes = A::kBytes + B::kBytes, kMmaK = 16;
};

}  // namespace groupmm::decode
