// The cluster of CTAs that split a tile's K. Only Hopper's kernels have more than one.
#pragma once

#include "runtime.h"
#include "warp.cuh"

namespace groupmm::decode {

template <int kCtas>
struct Cluster {
  __device__ static unsigned rank() { return blockIdx.x % kCtas; }

  // A barrier that orders shared memory alone. The usual one waits for all global stores too.
  __device__ static void synchronize() {
    if constexpr (kCtas == 1) {
      __syncthreads();
    } else {
      arrive();
      asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    }
  }

  // The barrier's first half, for a cluster of more than one CTA.
  __device__ static void arrive() {
    __syncwarp();
    asm volatile(
        "fence.release.sync_restrict::shared::cta.cluster;\n"
        "barrier.cluster.arrive.relaxed.aligned;" ::
            : "memory");
  }

  // Reads another CTA's copy of `shared`, through distributed shared memory.
  __device__ static float4 of_cta(int rank, const float4& shared) {
    if constexpr (kCtas == 1) {
      return shared;
    } else {
      float4 value;
      asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
                   : "r"(address_in_cta(rank, &shared)));
      return value;
    }
  }
};

}  // namespace groupmm::decode
