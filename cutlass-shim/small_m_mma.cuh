// What the kernel for small-M groups needs of the vendor: an MMA of 16 columns by 8 rows, with four
// 16-byte vectors along K.
#pragma once

#include <cute/arch/mma_sm80.hpp>

#include "numbers.cuh"
#include "warp.cuh"
#include "words.cuh"

namespace groupmm::small_m {

// The second argument of `__launch_bounds__`.
constexpr int occupancy_bound(int, int ctas_per_sm) { return ctas_per_sm; }

// The compiler cannot see through these. It would otherwise work out all that follows from a value
// before a loop, and hold that in registers.
__device__ __forceinline__ unsigned opaque(unsigned value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class T>
__device__ __forceinline__ T* opaque(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

template <int kCount>
__device__ __forceinline__ void load_global(const void* address, uint32_t (&words)[kCount]) {
  using Words = Packed<uint32_t, kCount>;
  __builtin_assume(__isGlobal(address));
  reinterpret_cast<Words&>(words) = *static_cast<const Words*>(address);
}

// A lane has one quarter of K, for `kColumns` columns and for one row. Its index says which.
struct Mma {
  static constexpr int kSide = 8, kColumns = 2, kAccumulators = 4;

  unsigned lane;

  __device__ int index() const { return lane / 4; }
  __device__ int quarter() const { return lane % 4; }

  // Whose column and whose row each of the lane's accumulators is for.
  __device__ int weight_index(int) const { return index(); }
  __device__ static int column(int accumulator) { return accumulator / 2; }
  __device__ int row_index(int accumulator) const { return quarter() * 2 + accumulator % 2; }

  template <class Input>
  __device__ __forceinline__ void add(const Vec128<Input> (&cols)[kColumns],
                                      const Vec128<Input>& row, float (&d)[kAccumulators]) const {
    if constexpr (std::is_same_v<Input, f32>) {
      // The tensor cores would round it.
#pragma unroll
      for (int i = 0; i < 16 * kAccumulators; ++i) {
        const int accumulator = i % kAccumulators, word = i / kAccumulators % 4,
                  from = i / kAccumulators / 4;
        const uint32_t weight = of_lane(index() * 4 + from, cols[column(accumulator)].words[word]);
        const uint32_t value = of_lane(row_index(accumulator) * 4 + from, row.words[word]);
        d[accumulator] = fmaf(__uint_as_float(weight), __uint_as_float(value), d[accumulator]);
      }
    } else {
      using Atom =
          std::conditional_t<std::is_same_v<Input, bf16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                             cute::SM80_16x8x16_F32F16F16F32_TN>;
#pragma unroll
      for (int half = 0; half < 4; half += 2) {
        const uint32_t *upper = cols[0].words + half, *lower = cols[1].words + half;
        Atom::fma(d[0], d[1], d[2], d[3], upper[0], lower[0], upper[1], lower[1], row.words[half],
                  row.words[half + 1], d[0], d[1], d[2], d[3]);
      }
    }
  }
};

}  // namespace groupmm::small_m
