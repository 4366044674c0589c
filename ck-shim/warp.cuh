// Shuffles and votes within a warp, which AMD calls a wave. All of its lanes must take part.
#pragma once

#include <hip/hip_runtime.h>

namespace groupmm {

constexpr int kWarpSize = 64;

__device__ inline int lane() { return threadIdx.x % kWarpSize; }

template <class T>
__device__ T of_lane(int source, T value) {
  struct Words {
    int words[sizeof(T) / sizeof(int)];
  } all = __builtin_bit_cast(Words, value);
#pragma unroll
  for (int& word : all.words) word = __builtin_amdgcn_ds_bpermute(source * sizeof(int), word);
  return __builtin_bit_cast(T, all);
}

// A bit for each lane.
using Lanes = uint64_t;

__device__ inline Lanes lanes_with(bool holds) { return __ballot(holds); }

__device__ inline int count_of(Lanes lanes) { return __builtin_popcountll(lanes); }

// Negative if there is none.
__device__ inline int first_lane_with(bool holds) { return __builtin_ffsll(lanes_with(holds)) - 1; }

// The first `distance` lanes keep their own value.
template <class T>
__device__ T of_earlier_lane(int distance, T value) {
  // This keeps the compiler from holding each distance's source in a register for a whole kernel.
  unsigned thread = threadIdx.x;
  asm volatile("" : "+v"(thread));
  const int own = thread % kWarpSize;
  return of_lane(own < distance ? own : own - distance, value);
}

}  // namespace groupmm
