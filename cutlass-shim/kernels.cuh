// The kernel families that `kernels.def` names. Each is instantiated in a file of its own.
#pragma once

#include <algorithm>

#include "families.cuh"
#include "warp.cuh"

namespace groupmm {

// The kernels for long groups. A trimmed tile of theirs still has much of a whole one's work.
template <class Input>
gmm_kernel describe_tuned(const char* name, gmm_shape tile, unsigned macs_per_cycle) {
  gmm_kernel kernel = describe_product<Input>(name, tile, macs_per_cycle);
  kernel.tuned = kernel.trims_rows = true;
  kernel.row_overhead = 150;
  kernel.alignment_bytes = 16;
  return kernel;
}

template <class Input_, int kBlockM_, int kBlockN_, int kBlockK_, int kStages_>
struct Sm80Gemm {
  using Input = Input_;
  static constexpr int kBlockM = kBlockM_, kBlockN = kBlockN_, kBlockK = kBlockK_,
                       kStages = kStages_;
  // A warp has 64 x 64 sums, but a block has a warp for each of an SM's four tensor cores.
  static constexpr int kWarps = std::max(4, kBlockM / 64 * (kBlockN / 64));
  static constexpr int kWarpsDown = kBlockM / 64, kWarpsAcross = kWarps / kWarpsDown,
                       kWarpsDeep = 1;
  static constexpr int kThreads = kWarps * kWarpSize;
  // The stages, and the tile source's state.
  static constexpr int kSharedBytes =
      kStages * (kBlockM + kBlockN) * kBlockK * sizeof(Input) + 2304;
  static void launch(const Job& job);
  static void preload();
};

template <class Input>
struct Sm90Gemm {
  static constexpr int kBlockN = 256, kBlockK = 64, kClusterSize = 2;
  static void launch(const Job& job);
  static void preload();
};

template <class Input>
gmm_kernel describe_sm90(const char* name, int rows) {
  using Geometry = Sm90Gemm<Input>;
  constexpr int kPer16Bits = 2 / sizeof(Input);
  const gmm_shape tile{rows, Geometry::kBlockN, Geometry::kBlockK * kPer16Bits};
  gmm_kernel kernel = describe_tuned<Input>(name, tile, 2048 * kPer16Bits);
  kernel.sms_per_tile = Geometry::kClusterSize;
  return kernel;
}

// The same tiles, with an activation or its derivative in the epilogue.
template <class Input>
struct Sm90Activated {
  static void launch(const Job& job);
  static void preload();
};

template <class Input>
struct Sm90Sparse {
  static void launch(const Job& job);
  static void preload();
};

// Those of `a` and `b`: r is row-major and c column-major.
enum class Layouts { rc, rr, cr };

template <class Input, Layouts kLayouts, bool kWritesF32, int kSms>
struct Sm100Gemm {
  static constexpr int kBlockM = 128 * kSms, kBlockN = 256, kBlockK = 64;
  static void launch(const Job& job);
  static void preload();
  static size_t workspace_bytes(const gmm_launch& launch);
};

template <class Math, class Input, int kBlockK>
struct FallbackGemm {
  static constexpr int kTileSize = 128;
  static void launch(const Job& job);
  static void preload();
};

template <class Math, class Input>
struct FallbackSparse {
  static void launch(const Job& job);
  static void preload();
};

}  // namespace groupmm
