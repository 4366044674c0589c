// The fallback kernels' main loop: MFMAs on operand tiles that are double-buffered in LDS.
#pragma once

#include <array>

#include "../gemm_params.cuh"
#include "registry.cuh"
#include "tile_iterator.cuh"

namespace groupmm::fallback {

constexpr int kTileSize = 128;  // along both M and N
using Waves = WaveGrid<kTileSize, kTileSize>;

// 16 bytes along K of one row of A or column of B. Each half of a wave covers the same 32 rows or
// columns, and the second half holds the fragments that follow the first half's.
using Fragment = Vector<uint64_t, 2>;

// Calls `mfma` for each MMA k-step of two fragments. This permutes K, which is harmless because A
// and B are permuted alike.
template <class MfmaOperand, class Mfma>
__device__ __forceinline__ void for_each_k_step(Fragment a, Fragment b, Mfma mfma) {
  using MfmaOperands = std::array<MfmaOperand, sizeof(Fragment) / sizeof(MfmaOperand)>;
  const auto xs = __builtin_bit_cast(MfmaOperands, a), ys = __builtin_bit_cast(MfmaOperands, b);
#pragma unroll
  for (size_t i = 0; i < xs.size(); ++i) mfma(xs[i], ys[i]);
}

template <class Input>
__device__ __forceinline__ void multiply(Fragment a, Fragment b, MfmaAccumulators& accumulators) {
  if constexpr (std::is_same_v<Input, f32>) {
    for_each_k_step<float>(a, b, [&](auto x, auto y) {
      accumulators = __builtin_amdgcn_mfma_f32_32x32x2f32(x, y, accumulators, 0, 0, 0);
    });
  } else if constexpr (std::is_same_v<Input, f16>) {
    for_each_k_step<Vector<f16, 4>>(a, b, [&](auto x, auto y) {
      accumulators = __builtin_amdgcn_mfma_f32_32x32x8f16(x, y, accumulators, 0, 0, 0);
    });
  } else {
    static_assert(std::is_same_v<Input, bf16>);
    for_each_k_step<Vector<short, 4>>(a, b, [&](auto x, auto y) {
      accumulators = __builtin_amdgcn_mfma_f32_32x32x8bf16_1k(x, y, accumulators, 0, 0, 0);
    });
  }
}

// One k-block of A, or of B transposed. Each row is padded by a fragment to avoid bank conflicts.
template <class Input, int kBlockK_>
struct alignas(Fragment) SmemTile {
  using value_type = Input;
  static constexpr int kBlockK = kBlockK_;
  static constexpr int kFragmentK = sizeof(Fragment) / sizeof(Input);

  Input rows[kTileSize][kBlockK + kFragmentK];

  __device__ Input& operator()(int row, int k) { return rows[row][k]; }

  __device__ Fragment fragment(int first_row, int first_k) const {
    const Input* row = rows[first_row + lane() % kMfmaSize];
    Fragment found;
    __builtin_memcpy(&found,
                     __builtin_assume_aligned(row + first_k + lane() / kMfmaSize * kFragmentK, 16),
                     sizeof found);
    return found;
  }
};

template <class Input, int kBlockK>
__device__ __forceinline__ void multiply(const SmemTile<Input, kBlockK>& a,
                                         const SmemTile<Input, kBlockK>& b,
                                         MfmaAccumulators* accumulators) {
#pragma unroll
  for (int k = 0; k < a.kBlockK; k += 2 * a.kFragmentK) {
#pragma unroll
    for (int mfma = 0; mfma < Waves::kMfmaTiles; ++mfma) {
      const int row = Waves::first_row() + mfma / Waves::kRepeatsN * Waves::kRepeatStrideM;
      const int col = Waves::first_col() + mfma % Waves::kRepeatsN * Waves::kRepeatStrideN;
      multiply<Input>(a.fragment(row, k), b.fragment(col, k), accumulators[mfma]);
    }
  }
}

// A CTA's LDS, which the main loop and the epilogue use in turn.
template <class SmemTile, class Store>
union Shared {
  struct {
    SmemTile a, b;
  } stages[2];
  typename Store::SubTile sub_tile;

  template <class Iterator, class Multiply>
  __device__ __forceinline__ void run(Iterator& a, Iterator& b, int k, Multiply multiply) {
    run_mainloop(
        a, b, k, [&](int stage) -> auto& { return stages[stage].a; },
        [&](int stage) -> auto& { return stages[stage].b; }, multiply);
  }
};

}  // namespace groupmm::fallback
