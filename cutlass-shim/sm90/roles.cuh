// What all Hopper kernels share: a block's start and end, its helper warps, and the launch.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "loader.cuh"
#include "trimmer.cuh"

namespace groupmm::sm90 {

enum HelperWarp { kLoaderWarp, kSchedulerWarp, kTrimmerWarp, kStorerWarp };

// Each warpgroup's registers for one thread. Some give them up for the consumers' sums, which would
// wait for ever if the block began with fewer than all need, so the build checks ptxas's count.
template <int... kRegisters>
constexpr bool kShareTheFile =
    (kRegisters + ...) <= 512 / sizeof...(kRegisters) / 8 * 8 * sizeof...(kRegisters);

// The role that takes results from the consumers, in a kernel that has one.
struct Takers {
  int warps;     // which read the tiles too
  int arrivals;  // with which they hand buffers back
};

__device__ inline void init_barriers(const Params& params, Takers takers, Shared& shared) {
  for (int i = 0; i < kStages; ++i) {
    shared.full[i].init(1);
    shared.untrimmed[i].init(1);
    shared.empty[i].init(kClusterSize * kConsumerWarps);
  }
  const int tile_readers = kConsumerWarps + 1 + params.trims + takers.warps;
  for (int i = 0; i < kTileSlots; ++i) {
    shared.tile_posted[i].init(1);
    shared.tile_mapped[i].init(1);
    shared.tile_taken[i].init(kClusterSize * tile_readers);
  }
  for (FullBarrier& barrier : shared.old_output) barrier.init(1);
  // Every thread arrives. One lane could speak for its warp, but racecheck would call that a race.
  for (EmptyBarrier& barrier : shared.handed_over) barrier.init(kWarpgroupSize);
  for (EmptyBarrier& barrier : shared.handed_back) barrier.init(takers.arrivals);
  cutlass::arch::fence_barrier_init();
}

template <class Memory>
__device__ __forceinline__ Memory& block_memory() {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Memory) <= 227 << 10, "the most that a Hopper block can have");
  return *reinterpret_cast<Memory*>(memory);
}

// Every thread begins with this, and ends with `leave_block`.
template <class Memory = Shared>
__device__ __forceinline__ Memory& enter_block(const Params& params, Takers takers) {
  Memory& shared = block_memory<Memory>();
  if (threadIdx.x == 0) init_barriers(params, takers, shared);
  if (threadIdx.x == kWarpgroupSize) {
    if (const void* offsets = params.tiles.groups.offsets.data) prefetch_to_l2(offsets);
    // A map that is never used is only zeros, which a prefetch does not interpret.
    for (const MappedOperand* operand : {&params.a, &params.b, &params.d}) {
      cute::prefetch_tma_descriptor(&operand->map);
    }
  }
  cute::cluster_arrive_relaxed();  // the barriers have a fence of their own
  cute::cluster_wait();
  pdl_wait();
  return shared;
}

// Neither block may leave while the other can still signal its barriers.
__device__ inline void leave_block() {
  __syncwarp();
  cute::cluster_sync();
}

__device__ inline int my_warpgroup() { return uniform(threadIdx.x / kWarpgroupSize); }

// Written so, and not as an equality, nvcc puts the helpers' code first. Beyond a kernel's first
// 64 KiB or so, the code that finds and loads the first tile took 4 microseconds longer.
__device__ inline bool is_helper(int warpgroup) { return warpgroup < 1; }

template <class Input, Major kMajorA, Major kMajorB, class Storer>
__device__ __forceinline__ void run_helpers(const Params& params, Shared& shared, Storer storer) {
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp == kLoaderWarp) {
    run_loader<Input, kMajorA, kMajorB>(params, shared);
  } else if (warp == kSchedulerWarp) {
    run_scheduler(params, shared);
  } else if (warp == kStorerWarp) {
    storer();
  } else if (!kIsFp8<Input> && params.trims) {
    run_trimmer<kMajorA, kMajorB>(params, shared);
  }
}

template <class Memory = Shared, class Arguments>
void launch_clusters(const Job& job, void (*kernel)(Arguments), unsigned threads,
                     const Arguments& arguments) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Memory)),
        "reserving shared memory");
  const unsigned blocks = job.launch.sms / kClusterSize * kClusterSize;
  enqueue(job, kernel, {blocks, threads, sizeof(Memory)}, arguments);
}

}  // namespace groupmm::sm90
