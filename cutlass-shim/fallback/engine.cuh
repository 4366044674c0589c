// What the general kernels multiply with: CuTe's MMA atoms, on slabs in shared memory.
#pragma once

#include <cute/tensor.hpp>

#include "../kernels.cuh"

namespace groupmm::fallback {

using namespace cute;

constexpr int kThreads = 256;
constexpr int kSize = FallbackGemm<f32, f32, 1>::kTileSize;

// Eight warps of 64 x 32. Padding each line by 16 bytes spreads a fragment over all banks.
template <class Atom, class Math, int kDepth>
struct TensorCores {
  using Mma = decltype(make_tiled_mma(Atom{}, Layout<Shape<_2, _4>>{}));
  using Slab = Layout<Shape<Int<kSize>, Int<kDepth>>, Stride<Int<kDepth + 16 / sizeof(Math)>, _1>>;
};

template <class Math, int kDepth>
struct Engine;

template <int kDepth>
struct Engine<bf16, kDepth> : TensorCores<SM80_16x8x16_F32BF16BF16F32_TN, bf16, kDepth> {};

template <int kDepth>
struct Engine<f16, kDepth> : TensorCores<SM80_16x8x16_F32F16F16F32_TN, f16, kDepth> {};

template <int kDepth>
struct Engine<tf32, kDepth> : TensorCores<SM80_16x8x8_F32TF32TF32F32_TN, tf32, kDepth> {};

// 8 x 8 elements a thread, in runs of four so that one shared load fetches a run.
template <int kDepth>
struct Engine<f32, kDepth> {
  using Runs = Layout<Shape<_16, _4>, Stride<_4, _1>>;
  using Mma =
      decltype(make_tiled_mma(UniversalFMA<float>{}, Layout<Shape<_16, _16>, Stride<_16, _1>>{},
                              cute::Tile<Runs, Runs, Underscore>{}));
  using Slab = Layout<Shape<Int<kSize>, Int<kDepth>>, Stride<_1, Int<kSize + 4>>>;
};

// Adds the product of two slabs in shared memory to this thread's sums. With two sets of sums,
// there are registers for only one slice's fragments.
template <bool kHasTwoSets, class ThreadMma, class Slab, class Sums>
__device__ __forceinline__ void multiply(const ThreadMma& mma, Slab a, Slab b, Sums& sums) {
  const auto my_a = mma.partition_A(a);
  const auto my_b = mma.partition_B(b);
  auto held_a = make_fragment_like(my_a(_, _, 0));
  auto held_b = make_fragment_like(my_b(_, _, 0));
#pragma unroll(kHasTwoSets ? 1 : decltype(size<2>(my_a))::value)
  for (int k = 0; k < size<2>(my_a); ++k) {
    copy(my_a(_, _, k), held_a);
    copy(my_b(_, _, k), held_b);
    gemm(mma, held_a, held_b, sums);
  }
}

// The row and the column of each of this thread's sums.
template <class ThreadMma>
__device__ auto places_of(const ThreadMma& mma) {
  return mma.partition_C(make_identity_tensor(Shape<Int<kSize>, Int<kSize>>{}));
}

}  // namespace groupmm::fallback
