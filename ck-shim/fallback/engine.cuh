// What the general kernels multiply with: the matrix cores, on slabs in LDS.
#pragma once

#include <array>

#include "../kernels.cuh"
#include "../product.cuh"
#include "tile_iterator.cuh"

namespace groupmm::fallback {

constexpr int kSize = FallbackGemm<f32>::kTileSize;
using Waves = WaveGrid<kSize, kSize>;

// 16 bytes of one line. The two halves of a wave hold consecutive fragments of 32 lines.
using Fragment = Vector<uint64_t, 2>;

// Calls `mfma` on each pair of pieces. Both factors are cut alike, so any cut gives the same sum.
template <class Piece, class Mfma>
__device__ __forceinline__ void for_each_piece(Fragment a, Fragment b, Mfma mfma) {
  using Pieces = std::array<Piece, sizeof(Fragment) / sizeof(Piece)>;
  const auto xs = __builtin_bit_cast(Pieces, a), ys = __builtin_bit_cast(Pieces, b);
#pragma unroll
  for (size_t i = 0; i < xs.size(); ++i) mfma(xs[i], ys[i]);
}

template <class Input>
__device__ __forceinline__ void multiply(Fragment a, Fragment b, BlockSums& sums) {
  if constexpr (std::is_same_v<Input, f32>) {
    for_each_piece<float>(a, b, [&](auto x, auto y) {
      sums = __builtin_amdgcn_mfma_f32_32x32x2f32(x, y, sums, 0, 0, 0);
    });
  } else if constexpr (std::is_same_v<Input, f16>) {
    for_each_piece<Vector<f16, 4>>(a, b, [&](auto x, auto y) {
      sums = __builtin_amdgcn_mfma_f32_32x32x8f16(x, y, sums, 0, 0, 0);
    });
  } else {
    for_each_piece<Vector<short, 4>>(a, b, [&](auto x, auto y) {
      sums = __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(x, y, sums, 0, 0, 0);
    });
  }
}

// One step of depth of one factor. Padding each line by a fragment spreads a read over all banks.
template <class Input, int kDepth_>
struct alignas(Fragment) Slab {
  using value_type = Input;
  static constexpr int kDepth = kDepth_;
  static constexpr int kFragmentDepth = sizeof(Fragment) / sizeof(Input);

  Input lines[kSize][kDepth + kFragmentDepth];

  __device__ Input& operator()(int line, int depth) { return lines[line][depth]; }

  __device__ Fragment fragment(int first_line, int first_depth) const {
    const Input* line = lines[first_line + lane() % kBlockSide];
    Fragment found;
    __builtin_memcpy(
        &found,
        __builtin_assume_aligned(line + first_depth + lane() / kBlockSide * kFragmentDepth, 16),
        sizeof found);
    return found;
  }
};

template <class Input, int kDepth>
__device__ __forceinline__ void multiply(const Slab<Input, kDepth>& a, const Slab<Input, kDepth>& b,
                                         BlockSums* sums) {
#pragma unroll
  for (int depth = 0; depth < a.kDepth; depth += 2 * a.kFragmentDepth) {
#pragma unroll
    for (int block = 0; block < Waves::kBlocks; ++block) {
      const int row = Waves::first_row() + block / Waves::kAcross * Waves::kRowStep;
      const int col = Waves::first_col() + block % Waves::kAcross * Waves::kColStep;
      multiply<Input>(a.fragment(row, depth), b.fragment(col, depth), sums[block]);
    }
  }
}

// A block's LDS.
template <class Slab, class Stores>
union Shared {
  struct {
    Slab a, b;
  } sides[2];
  typename Stores::Strip strip;

  template <class Loader, class Multiply>
  __device__ __forceinline__ void stream(Loader& a, Loader& b, int depth, Multiply multiply) {
    run_mainloop(
        a, b, depth, [&](int side) -> auto& { return sides[side].a; },
        [&](int side) -> auto& { return sides[side].b; }, multiply);
  }
};

}  // namespace groupmm::fallback
