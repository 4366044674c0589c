// The Hopper kernel: gives each warp its role, and builds the arguments on the host.
#pragma once

#include "pipeline.cuh"  // first: it enables CuTe's extended MMA shapes

#include <cutlass/arch/reg_reconfig.h>

#include "epilogue.cuh"
#include "loader.cuh"
#include "map_fetcher.cuh"
#include "mma.cuh"
#include "trimmer.cuh"

namespace groupmm::sm90 {

enum HelperWarp { kLoaderWarp, kSchedulerWarp, kTrimmerWarp, kMapFetcherWarp };

// The helpers give registers up for the consumers' sums. The consumers would wait for ever if
// the block began with fewer than both need, so the build checks ptxas's count.
constexpr int kHelperRegisters = 56, kConsumerRegisters = 224, kLaunchRegisters = 168;
static_assert(kHelperRegisters + kConsumers * kConsumerRegisters <=
              (1 + kConsumers) * kLaunchRegisters);

__device__ inline void init_barriers(Shared& shared, bool trims) {
  for (int i = 0; i < kStages; ++i) {
    shared.full[i].init(1);
    shared.untrimmed[i].init(1);
    shared.empty[i].init(kClusterSize * kConsumerWarps);
  }
  const int tile_readers = kConsumerWarps + 1 + trims;
  for (int i = 0; i < kTileSlots; ++i) {
    shared.tile_posted[i].init(1);
    shared.tile_mapped[i].init(1);
    shared.tile_taken[i].init(kClusterSize * tile_readers);
  }
  for (FullBarrier& barrier : shared.old_output) barrier.init(1);
  cutlass::arch::fence_barrier_init();
}

template <class Input, Major kMajorA, Major kMajorB>
__device__ __forceinline__ void run_consumer(const Params& params, Shared& shared, int consumer) {
  TileReader tiles(params);
  MmaLoop<Input, kMajorA, kMajorB> mma(shared, consumer);
  Epilogue<Input> epilogue(params, shared, consumer);
  for (Tile tile; tiles.next(shared, tile);) {
    if (uniform(epilogue.first_col() >= tile.cols)) {
      mma.skip(tile);
      continue;
    }
    epilogue.prepare(tile);
    Sums sums;
    mma.multiply(tile, epilogue, sums);
    epilogue.store(tile, sums);
  }
  epilogue.finish();
}

template <class Input, Major kMajorA, Major kMajorB>
__global__ void __cluster_dims__(kClusterSize) __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH__  // the host's pass lacks the MMA shapes
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = uniform(threadIdx.x / kWarpSize), warpgroup = warp / 4;
  if (threadIdx.x == 0) init_barriers(shared, params.trims);
  cute::cluster_sync();
  await_previous_kernel();

  if (warpgroup == 0) {
    cutlass::arch::warpgroup_reg_dealloc<kHelperRegisters>();
    if (warp == kLoaderWarp) {
      run_loader<kMajorA, kMajorB>(params, shared);
    } else if (warp == kSchedulerWarp && cute::block_rank_in_cluster() == 0) {
      run_scheduler(params.tiles, shared);
    } else if (warp == kTrimmerWarp && params.trims) {
      run_trimmer<kMajorA, kMajorB>(params, shared);
    } else if (warp == kMapFetcherWarp && params.has_lists && cute::elect_one_sync()) {
      run_map_fetcher(params, shared);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    run_consumer<Input, kMajorA, kMajorB>(params, shared, warpgroup - 1);
  }
  // Neither block may leave while the other can still signal its barriers.
  __syncwarp();
  cute::cluster_sync();
#endif
}

template <class Input>
auto kernel_for(bool a_along_k, bool b_along_k) {
  if (a_along_k) {
    return b_along_k ? gemm_kernel<Input, Major::K, Major::K>
                     : gemm_kernel<Input, Major::K, Major::MN>;
  }
  return b_along_k ? gemm_kernel<Input, Major::MN, Major::K>
                   : gemm_kernel<Input, Major::MN, Major::MN>;
}

}  // namespace groupmm::sm90

namespace groupmm {

template <class Input>
void Sm90Gemm<Input>::launch(const Job& job) {
  using namespace sm90;
  const gmm_launch& launch = job.launch;
  Setup setup(job);
  Params params{};
  params.a = map_operand(launch, Role::kA, setup);
  params.b = map_operand(launch, Role::kB, setup);
  const bool has_lead = params.a.addressing == Addressing::kPackedInner ||
                        params.b.addressing == Addressing::kPackedInner;
  params.trims = has_lead && launch.form == GMM_RAGGED_DEPTH;
  // A map clips only a group's end, so it cannot store rows that begin after a lead.
  params.d_is_mapped = can_map_output(launch) && (!has_lead || params.trims);
  if (params.d_is_mapped) params.d = map_operand(launch, Role::kD, setup);
  params.has_lists = params.a.list || params.b.list || params.d.list;
  params.output = setup.output(!params.d_is_mapped);

  // Elsewhere than in packed rows, no map can clip a box at a tile's end.
  const bool clips_rows = launch.form == GMM_RAGGED_ROWS && !has_lead;
  Tiling tiling{int(job.kernel.tile_m), kTileCols, clips_rows ? kRowStep : kBoxSize};
  if (has_lead) tiling.start_alignment = kMapAlignment / sizeof(Input);
  params.tiles = setup.finish(tiling);

  const auto kernel =
      kernel_for<Input>(launch.a.layout == GMM_ROW_MAJOR, launch.b.layout == GMM_COLUMN_MAJOR);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)),
        "reserving shared memory");
  const unsigned blocks = launch.sms / kClusterSize * kClusterSize;
  enqueue(job, kernel, {blocks, kThreads, sizeof(Shared)}, params);
}

template <class Input>
void Sm90Gemm<Input>::preload() {
  for (const bool a_along_k : {false, true}) {
    for (const bool b_along_k : {false, true}) {
      groupmm::preload(sm90::kernel_for<Input>(a_along_k, b_along_k));
    }
  }
}

}  // namespace groupmm
