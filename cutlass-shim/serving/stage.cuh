// One step of both factors in shared memory.
#pragma once

#include "../sm80/slab.cuh"

namespace groupmm::serving {

using sm80::Slab;
using sm80::Warps;

// The rows, and after them the weights.
template <class Row, bool kAlongDepth>
struct Stage {
  using Rows = Slab<typename Row::Input, Row::kRows, Row::kDepth, true>;
  using Weights = Slab<typename Row::Input, Row::kCols, Row::kDepth, kAlongDepth>;
  static constexpr int kBytes = Rows::kBytes + Weights::kBytes, kMmaDepth = 16;
};

}  // namespace groupmm::serving
