// One step of both factors in shared memory.
#pragma once

#include "../sm80/slab.cuh"

namespace groupmm::serving {

using sm80::Slab;
using sm80::Warps;

// The rows, and after them the weights.
template <class Config, bool kAlongDepth>
struct Stage {
  using Rows = Slab<typename Config::Input, Config::kBlockM, Config::kBlockK, true>;
  using Weights = Slab<typename Config::Input, Config::kBlockN, Config::kBlockK, kAlongDepth>;
  static constexpr int kBytes = Rows::kBytes + Weights::kBytes, kMmaDepth = 16;
};

}  // namespace groupmm::serving
