// The kernel families that `kernels.def` names. Each is instantiated in a file of its own.
#pragma once

#include "families.cuh"

namespace groupmm {

// Of `a` and `b`: row- or column-major.
enum class Layouts { rc, rr, cr };

template <class Input_, Layouts kLayouts, int kRows_, int kCols_, int kDepth_, bool kIsPadded_,
          int kBlocksPerCu_>
struct CdnaGemm {
  using Input = Input_;
  static constexpr int kRows = kRows_, kCols = kCols_, kDepth = kDepth_;
  static constexpr int kBlocksPerCu = kBlocksPerCu_;
  static constexpr bool kIsPadded = kIsPadded_;
  // Whether a factor's lines run along the depth, or across it.
  static constexpr bool kAAlongDepth = kLayouts != Layouts::cr;
  static constexpr bool kBAlongDepth = kLayouts == Layouts::rc;

  static constexpr int kVectorBytes = 16;
  // ck_tile's offsets are signed 32-bit counts of bytes, and a tile has up to 256 lines.
  static constexpr int kMaxLineStrideBytes = 1 << 22;
  // The two slabs, or the epilogue's strip of sums.
  static constexpr int kSharedBytes =
      std::max<int>((kRows + kCols) * kDepth * sizeof(Input), std::min(kRows, 64) * 128 * 4);

  static void launch(const Job& job);
  static void preload();
};

template <class Input>
struct GeneralGemm {
  static constexpr int kTileSize = 128, kTileDepth = 64 / sizeof(Input);
  static void launch(const Job& job);
  static void preload();
};

}  // namespace groupmm
