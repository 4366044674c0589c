// Single instructions that many kernels use. All lanes of a warp take part in those that pass
// values.
#pragma once

#include <cstdint>

namespace groupmm {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = ~0u;

__device__ inline int lane() { return threadIdx.x % kWarpSize; }

template <class T>
__device__ T of_lane(int source, T value) {
  return __shfl_sync(kAllLanes, value, source);
}

// A bit for each lane.
using Lanes = uint32_t;

__device__ inline Lanes lanes_with(bool holds) { return __ballot_sync(kAllLanes, holds); }

__device__ inline int count_of(Lanes lanes) { return __popc(lanes); }

// Negative if there is none.
__device__ inline int first_lane_with(bool holds) { return __ffs(lanes_with(holds)) - 1; }

// The first `distance` lanes keep their own.
template <class T>
__device__ T of_earlier_lane(int distance, T value) {
  return __shfl_up_sync(kAllLanes, value, distance);
}

// Hidden from the compiler, which would otherwise work out all that follows from it once, and hold
// that in registers throughout the kernel.
__device__ __forceinline__ unsigned thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Where a CTA of this cluster has what this one has at `shared`. From Hopper on.
__device__ __forceinline__ uint32_t address_in_cta(int cta, const void* shared) {
  uint32_t address = __cvta_generic_to_shared(shared);
  asm volatile("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(cta));
  return address;
}

}  // namespace groupmm
