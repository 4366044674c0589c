// AMD's part of the small-M kernel: an MMA of 16 columns by 16 rows, over 64 bytes of K.
#pragma once

#include "mfma.cuh"
#include "words.cuh"

namespace groupmm::small_m {

// The second argument of `__launch_bounds__`, which on HIP counts waves per SIMD. A CU has four.
constexpr int occupancy_bound(int waves, int ctas_per_cu) { return waves * ctas_per_cu / 4; }

// These hide a value from the optimiser. It would otherwise hoist all that depends on the value out
// of a loop, and hold that in registers.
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

// A lane supplies one quarter of the MMA's K, for `kColumns` columns of the weights and for one row
// of `a`. `index()` says which column and row.
struct Mma {
  static constexpr int kSide = 16, kColumns = 1, kAccumulators = 4;

  unsigned lane;

  __device__ int index() const { return lane % kSide; }
  __device__ int quarter() const { return lane / kSide; }

  // The `index()` of the lanes that supplied the column and the row of each accumulator.
  __device__ int weight_index(int accumulator) const {
    return quarter() * kAccumulators + accumulator;
  }
  __device__ static int column(int) { return 0; }
  __device__ int row_index(int) const { return index(); }

  template <class Input>
  __device__ __forceinline__ void add(const Vec128<Input> (&cols)[kColumns],
                                      const Vec128<Input>& row,
                                      float (&accumulators)[kAccumulators]) const {
    mfma::Sums d{accumulators[0], accumulators[1], accumulators[2], accumulators[3]};
    if constexpr (std::is_same_v<Input, f32>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        d = __builtin_amdgcn_mfma_f32_16x16x4f32(__uint_as_float(cols[0].words[i]),
                                                 __uint_as_float(row.words[i]), d, 0, 0, 0);
      }
    } else {
      d = mfma::add<Input>(fragment_of(cols[0]), fragment_of(row), d);
    }
#ifdef __gfx90a__
    // The result needs 11 wait states, and LLVM misses the path around the caller's loop.
    if constexpr (std::is_same_v<Input, f32>) asm volatile("s_nop 7\ns_nop 2" : "+v"(d));
#endif
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) accumulators[i] = d[i];
  }

 private:
  template <class T>
  __device__ static Fragment fragment_of(const Vec128<T>& vector) {
    return {vector.words[0], vector.words[1], vector.words[2], vector.words[3]};
  }
};

}  // namespace groupmm::small_m
