// The configurations of the tuned kernels, with one row for each.
#pragma once

#include "registry.cuh"

namespace groupmm::cdna {

// What the FP8 matrix cores take: E4M3 FNUZ on gfx942, and OCP's E4M3 on gfx950. The kernels only
// move its bits, so one instance is listed under each architecture's own format.
using native_fp8 = ck_tile::fp8_t;
static_assert(kIsFp8<native_fp8>);

// Whether `a` and `b` are row- or column-major. rc is a linear layer's forward pass, rr its input
// gradient and cr its weight gradient.
enum Layouts { rc, rr, cr };

// With a K-major operand, K must be a multiple of `kBlockK`, or of 16 bytes if the kernel is
// padded. cr has no such operand, so it takes any K without padding.
template <class Input_, Layouts kLayouts_, int kBlockM_, int kBlockN_, int kBlockK_,
          bool kIsPadded_, int kCtasPerCu_>
struct Config {
  using Input = Input_;
  static constexpr Layouts kLayouts = kLayouts_;
  static constexpr int kBlockM = kBlockM_, kBlockN = kBlockN_, kBlockK = kBlockK_;
  static constexpr int kCtasPerCu = kCtasPerCu_;
  static constexpr bool kIsPadded = kIsPadded_;
  // An operand is K-major if K is its contiguous dimension.
  static constexpr bool kAIsKMajor = kLayouts != cr, kBIsKMajor = kLayouts == rc;
  // The tiles of A and B, or the epilogue's sub-tile of accumulators.
  static constexpr int kSharedBytes =
      std::max<int>((kBlockM + kBlockN) * kBlockK * sizeof(Input), std::min(kBlockM, 64) * 128 * 4);
};

// Instantiates and describes one kernel, which is listed for the type `Input`. gemm.cuh defines it,
// and bench/stock_ck_tile.hip does so for ck_tile's own kernel.
template <class Config, class Input = typename Config::Input>
Kernel instance(unsigned architecture, unsigned macs_per_cycle);

// The MACs per cycle of a CU only rank the kernels, and none is measured. They make tiles of one
// area equal, and make padding cost the 15% that others report.
template <class Input>
std::vector<Kernel> kernels(unsigned architecture) {
  return {
      // Input, layouts, tile M, N and K, padded, CTAs per CU; then MACs per cycle.
      instance<Config<Input, rc, 256, 128, 64, false, 1>>(architecture, 1024),
      instance<Config<Input, rc, 128, 128, 64, false, 2>>(architecture, 1024),
      instance<Config<Input, rc, 128, 128, 64, true, 2>>(architecture, 890),
      instance<Config<Input, rc, 32, 128, 64, true, 3>>(architecture, 890),
      instance<Config<Input, rr, 128, 256, 64, false, 1>>(architecture, 1280),
      instance<Config<Input, rr, 128, 128, 64, false, 2>>(architecture, 1024),
      instance<Config<Input, rr, 128, 128, 64, true, 2>>(architecture, 890),
      instance<Config<Input, rr, 32, 128, 64, true, 3>>(architecture, 890),
      // Others use 256 x 256 x 32, whose accumulators overflow into a second register file. The
      // compiler (clang 22) then copies them back and forth in each k-block, and on gfx90a
      // ck_tile's own kernel spills.
      instance<Config<Input, cr, 256, 128, 64, false, 1>>(architecture, 1024),
      instance<Config<Input, cr, 128, 128, 32, false, 2>>(architecture, 1024),
  };
}

// `Input` is the format that the architecture's matrix cores read.
template <class Input>
std::vector<Kernel> fp8_kernels(unsigned architecture) {
  return {
      instance<Config<native_fp8, rc, 256, 128, 128, false, 1>, Input>(architecture, 2048),
      instance<Config<native_fp8, rc, 128, 128, 128, true, 2>, Input>(architecture, 1780),
  };
}

}  // namespace groupmm::cdna
