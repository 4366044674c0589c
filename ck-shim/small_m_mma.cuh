// What the kernel for short groups needs of the vendor: 16 columns by 16 rows, four chunks deep.
#pragma once

#include "numbers.cuh"
#include "warp.cuh"
#include "words.cuh"

namespace groupmm::small_m {

// The second argument of `__launch_bounds__`, which counts the waves of one of a CU's four SIMDs.
constexpr int occupancy_bound(int waves, int blocks_per_cu) { return waves * blocks_per_cu / 4; }

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

// The compiler cannot see through these. It would otherwise work out all that follows from a value
// before a loop, and hold that in registers.
__device__ __forceinline__ unsigned opaque(unsigned value) {
  asm volatile("" : "+v"(value));
  return value;
}

template <class T>
__device__ __forceinline__ T* opaque(T* pointer) {
  asm volatile("" : "+v"(pointer));
  return pointer;
}

template <int kCount>
__device__ __forceinline__ void load_global(const void* address, uint32_t (&words)[kCount]) {
  const auto loaded = *(const __attribute__((address_space(1))) Vector<uint32_t, kCount>*)address;
#pragma unroll
  for (int i = 0; i < kCount; ++i) words[i] = loaded[i];
}

// A lane has one quarter of the depth, of `kColumns` columns and of one row. Its line says which.
struct Mma {
  static constexpr int kSide = 16, kColumns = 1, kAccumulators = 4;

  unsigned lane;

  __device__ int index() const { return lane % kSide; }
  __device__ int quarter() const { return lane / kSide; }

  // Whose column and whose row each of the lane's sums is for.
  __device__ int weight_index(int sum) const { return quarter() * kAccumulators + sum; }
  __device__ static int column(int) { return 0; }
  __device__ int row_index(int) const { return index(); }

  template <class Input>
  __device__ __forceinline__ void add(const Vec128<Input> (&cols)[kColumns],
                                      const Vec128<Input>& row,
                                      float (&sums)[kAccumulators]) const {
    constexpr int kWords = sizeof(Input) == 4 ? 1 : 2;
    Vector<float, kAccumulators> d{sums[0], sums[1], sums[2], sums[3]};
#pragma unroll
    for (int i = 0; i < 4; i += kWords) {
      const uint32_t *a = cols[0].words + i, *b = row.words + i;
      if constexpr (std::is_same_v<Input, f32>) {
        d = __builtin_amdgcn_mfma_f32_16x16x4f32(__uint_as_float(*a), __uint_as_float(*b), d, 0, 0,
                                                 0);
      } else if constexpr (std::is_same_v<Input, f16>) {
        d = __builtin_amdgcn_mfma_f32_16x16x16f16(four<f16>(a), four<f16>(b), d, 0, 0, 0);
      } else {
        d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(four<short>(a), four<short>(b), d, 0, 0, 0);
      }
    }
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) sums[i] = d[i];
  }

 private:
  template <class T>
  __device__ static Vector<T, 4> four(const uint32_t* words) {
    return __builtin_bit_cast(Vector<T, 4>, (Vector<uint32_t, 2>{words[0], words[1]}));
  }
};

}  // namespace groupmm::small_m
