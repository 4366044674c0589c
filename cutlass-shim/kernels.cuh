// The kernel families that `kernels.def` names. Each is instantiated in a file of its own.
#pragma once

#include "families.cuh"

namespace groupmm {

template <class Input>
struct Sm90Gemm {
  static constexpr int kTileCols = 256, kTileDepth = 64, kClusterSize = 2;
  static void launch(const Job& job);
  static void preload();
};

template <class Math, class Input, int kTileDepth>
struct GeneralGemm {
  static constexpr int kTileSize = 128;
  static void launch(const Job& job);
  static void preload();
};

}  // namespace groupmm
