// The kernel families that `kernels.def` names. Each is instantiated in a file of its own.
#pragma once

#include "families.cuh"

namespace groupmm {

// What the FP8 matrix cores take: E4M3 FNUZ on gfx942, and OCP's E4M3 on gfx950. Their kernels
// only move its bits, so one instance is listed under each architecture's own format.
using native_fp8 = ck_tile::fp8_t;

// Of `a` and `b`: row- or column-major.
enum class Layouts { rc, rr, cr };

template <class Input_, Layouts kLayouts, int kBlockM_, int kBlockN_, int kBlockK_, bool kIsPadded_,
          int kCtasPerCu_>
struct CdnaGemm {
  using Input = Input_;
  static constexpr int kBlockM = kBlockM_, kBlockN = kBlockN_, kBlockK = kBlockK_;
  static constexpr int kCtasPerCu = kCtasPerCu_;
  static constexpr bool kIsPadded = kIsPadded_;
  // Whether a factor's lines run along the depth, or across it.
  static constexpr bool kAAlongDepth = kLayouts != Layouts::cr;
  static constexpr bool kBAlongDepth = kLayouts == Layouts::rc;

  static constexpr int kVectorBytes = 16;
  // ck_tile's offsets are signed 32-bit counts of bytes, and a tile has up to 256 lines.
  static constexpr int kMaxLineStrideBytes = 1 << 22;
  // The two slabs, or the epilogue's strip of sums.
  static constexpr int kSharedBytes =
      std::max<int>((kBlockM + kBlockN) * kBlockK * sizeof(Input), std::min(kBlockM, 64) * 128 * 4);

  static void launch(const Job& job);
  static void preload();
};

template <class Input>
struct FallbackGemm {
  // What the matrix cores are given.
  using Math = std::conditional_t<kIsFp8<Input>, bf16, Input>;
  static constexpr int kTileSize = 128, kBlockK = 64 / sizeof(Math);
  static void launch(const Job& job);
  static void preload();
};

template <class Input>
struct FallbackSparse {
  static void launch(const Job& job);
  static void preload();
};

}  // namespace groupmm
