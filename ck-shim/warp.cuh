// Shuffles and votes within a warp, which AMD calls a wave. All of its lanes must take part.
#pragma once

#include <hip/hip_runtime.h>

namespace groupmm {

constexpr int kWarpSize = 64;

__device__ inline int lane() { return threadIdx.x % kWarpSize; }

template <class T>
__device__ T of_lane(int source, T value) {
  return __shfl(value, source, kWarpSize);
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
  return __shfl_up(value, distance, kWarpSize);
}

}  // namespace groupmm
