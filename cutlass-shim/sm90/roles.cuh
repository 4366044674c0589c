// Warp specialisation for the Hopper kernels: a CTA's start and end, the roles in its producer
// warpgroup, and the launch.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "k_residue.cuh"
#include "tma_warp.cuh"

namespace groupmm::sm90 {

// A first gather warp takes the place of the K-residue warp, and a second that of the store warp.
enum ProducerWarp { kTmaWarp, kSchedulerWarp, kResidueWarp, kStoreWarp };

template <Gather kGather, Major kMajorA>
constexpr int kGatherWarps = kGather == Gather::kNone ? 0 : 1 + (kMajorA == Major::K);

// A kernel that gathers includes gatherer.cuh.
template <Gather kGather, Major kMajorA>
__device__ void run_gather_warp(const Params& params, SharedStorage& shared, int warp);

// Whether these `setmaxnreg` counts, one for each warpgroup, fit the registers that the CTA starts
// with. Otherwise the consumers would wait for ever. GROUPMM_REGISTERS comes from the source file's
// `build:` line, and the build checks that ptxas gave each thread exactly that many.
template <int... kRegisters>
constexpr bool kFitsRegisterFile = (kRegisters + ...) <= GROUPMM_REGISTERS * sizeof...(kRegisters);

// The warps that read the epilogue's staging buffers, in a kernel that has any.
struct StagingReaders {
  int warps;     // They read the scheduler's tiles too.
  int arrivals;  // on each `staging_empty` barrier
};

__device__ inline void init_barriers(const Params& params, StagingReaders readers, int gather_warps,
                                     SharedStorage& shared) {
  for (int i = 0; i < kStages; ++i) {
    shared.full[i].init(1 + gather_warps * kWarpSize);
    shared.full_before_mask[i].init(1);
    shared.empty[i].init(kClusterSize * kConsumerWarps);
  }
  const int tile_readers = kConsumerWarps + 1 + params.masks_k + gather_warps + readers.warps;
  for (int i = 0; i < kTileStages; ++i) {
    shared.tile_full[i].init(1);
    shared.maps_ready[i].init(1);
    shared.tile_empty[i].init(kClusterSize * tile_readers);
  }
  for (TransactionBarrier& barrier : shared.source_full) barrier.init(1);
  // Every thread arrives. One lane could arrive for its warp, but racecheck would report a race.
  for (ArrivalBarrier& barrier : shared.staging_full) barrier.init(kWarpgroupSize);
  for (ArrivalBarrier& barrier : shared.staging_empty) barrier.init(readers.arrivals);
  cutlass::arch::fence_barrier_init();
}

template <class Storage>
__device__ __forceinline__ Storage& shared_storage() {
  extern __shared__ __align__(1024) char memory[];
  static_assert(sizeof(Storage) <= 227 << 10, "the most that a Hopper CTA can have");
  return *reinterpret_cast<Storage*>(memory);
}

// Every thread begins with this, and ends with `leave_cta`.
template <class Storage = SharedStorage>
__device__ __forceinline__ Storage& enter_cta(const Params& params, StagingReaders readers,
                                              int gather_warps = 0) {
  Storage& shared = shared_storage<Storage>();
  if (threadIdx.x == 0) init_barriers(params, readers, gather_warps, shared);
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

// Neither CTA may exit while the other can still arrive on its barriers.
__device__ inline void leave_cta() {
  __syncwarp();
  cute::cluster_sync();
}

__device__ inline int my_warpgroup() { return uniform(threadIdx.x / kWarpgroupSize); }

// With `<` in place of `==`, nvcc puts the producer's code first. When it lay beyond the kernel's
// first 64 KiB or so, finding and loading the first tile took 4 microseconds longer.
__device__ inline bool is_producer(int warpgroup) { return warpgroup < 1; }

template <class Input, Major kMajorA, Major kMajorB, Gather kGather = Gather::kNone,
          class StoreWarp>
__device__ __forceinline__ void run_producer(const Params& params, SharedStorage& shared,
                                             StoreWarp store_warp) {
  const int warp = uniform(threadIdx.x / kWarpSize);
  if (warp == kTmaWarp) {
    run_tma_warp<Input, kMajorA, kMajorB, kGather>(params, shared);
  } else if (warp == kSchedulerWarp) {
    run_scheduler_warp<kGather, kMajorA>(params, shared);
  } else if (kGatherWarps<kGather, kMajorA> < 2 && warp == kStoreWarp) {
    store_warp();
  } else if constexpr (kGather != Gather::kNone) {
    run_gather_warp<kGather, kMajorA>(params, shared, warp - kResidueWarp);
  } else if (!kIsFp8<Input> && params.masks_k) {
    run_residue_warp<kMajorA, kMajorB>(params, shared);
  }
}

template <class Storage = SharedStorage, class Arguments>
void launch_clusters(const Job& job, void (*kernel)(Arguments), unsigned threads,
                     const Arguments& arguments) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Storage)),
        "reserving shared memory");
  const unsigned ctas = job.launch.sms / kClusterSize * kClusterSize;
  enqueue(job, kernel, {ctas, threads, sizeof(Storage)}, arguments);
}

// What the dense families have in common. Kernels with fewer `rows` in a tile run the same code,
// and fill the GPU when there are few rows in all.
template <class Input>
Kernel describe_dense(const char* variant, int rows) {
  const gmm_shape tile{rows, kClusterSize * kCtaN, kBlockKOf<Input>};
  const std::string name = "sm90_" + name_of<Input>() + variant + "_" + name_of(tile);
  Kernel kernel = describe_gemm<Input>(name, tile, /*macs_per_cycle=*/4096 / sizeof(Input));
  kernel.is_tuned = kernel.trims_rows = true;
  kernel.row_overhead = 150;  // A tile with few rows still has much of a whole one's work.
  kernel.alignment_bytes = kMapAlignment;
  kernel.sms_per_tile = kClusterSize;
  return kernel;
}

}  // namespace groupmm::sm90
