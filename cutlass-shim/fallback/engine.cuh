// What the fallback kernels multiply with: CuTe's MMA atoms, on tiles in shared memory.
#pragma once

#include <cute/tensor.hpp>

// CuTe makes this an error in all the code that follows it.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

#include "registry.cuh"

namespace groupmm::fallback {

using namespace cute;

constexpr int kThreads = 256;
constexpr int kSize = 128;  // a tile's M and N

// Eight warps of 64 x 32. Padding each row by 16 bytes spreads a fragment over all banks.
template <class Atom, class Math, int kBlockK>
struct TensorCores {
  using Mma = decltype(make_tiled_mma(Atom{}, Layout<Shape<_2, _4>>{}));
  using SmemTile =
      Layout<Shape<Int<kSize>, Int<kBlockK>>, Stride<Int<kBlockK + 16 / sizeof(Math)>, _1>>;
};

template <class Math, int kBlockK>
struct Engine;

template <int kBlockK>
struct Engine<bf16, kBlockK> : TensorCores<SM80_16x8x16_F32BF16BF16F32_TN, bf16, kBlockK> {};

template <int kBlockK>
struct Engine<f16, kBlockK> : TensorCores<SM80_16x8x16_F32F16F16F32_TN, f16, kBlockK> {};

template <int kBlockK>
struct Engine<tf32, kBlockK> : TensorCores<SM80_16x8x8_F32TF32TF32F32_TN, tf32, kBlockK> {};

// A thread has 8 x 8 elements, in vectors of four so that one shared load fetches each.
template <int kBlockK>
struct Engine<f32, kBlockK> {
  using Vectors = Layout<Shape<_16, _4>, Stride<_4, _1>>;
  using Mma =
      decltype(make_tiled_mma(UniversalFMA<float>{}, Layout<Shape<_16, _16>, Stride<_16, _1>>{},
                              cute::Tile<Vectors, Vectors, Underscore>{}));
  using SmemTile = Layout<Shape<Int<kSize>, Int<kBlockK>>, Stride<_1, Int<kSize + 4>>>;
};

// Multiplies one k-block into this thread's accumulators. With two sets of accumulators, there are
// registers for only one MMA k-step's fragments.
template <bool kHasTwoSets, class ThreadMma, class SmemTile, class Accumulators>
__device__ __forceinline__ void multiply(const ThreadMma& mma, SmemTile a, SmemTile b,
                                         Accumulators& accumulators) {
  const auto my_a = mma.partition_A(a);
  const auto my_b = mma.partition_B(b);
  auto held_a = make_fragment_like(my_a(_, _, 0));
  auto held_b = make_fragment_like(my_b(_, _, 0));
#pragma unroll(kHasTwoSets ? 1 : decltype(size<2>(my_a))::value)
  for (int k = 0; k < size<2>(my_a); ++k) {
    copy(my_a(_, _, k), held_a);
    copy(my_b(_, _, k), held_b);
    gemm(mma, held_a, held_b, accumulators);
  }
}

// The row and the column of each of this thread's accumulators.
template <class ThreadMma>
__device__ auto places_of(const ThreadMma& mma) {
  return mma.partition_C(make_identity_tensor(Shape<Int<kSize>, Int<kSize>>{}));
}

// The part of a kernel's name that says what it multiplies.
template <class Math, class Input>
std::string name_of_math() {
  if constexpr (std::is_same_v<Math, tf32>) {
    return "tf32";
  } else {
    return name_of<Input>() + (std::is_same_v<Math, Input> ? "" : "_as_" + name_of<Math>());
  }
}

}  // namespace groupmm::fallback
