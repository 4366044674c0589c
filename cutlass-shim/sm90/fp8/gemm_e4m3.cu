// The Hopper kernel for FP8, with any of the three kinds of scales.
#include "../roles.cuh"
#include "epilogue.cuh"
#include "mma.cuh"

namespace groupmm::sm90::fp8 {
namespace {

constexpr int kHelperRegisters = 40, kConsumerRegisters = 232;
static_assert(kShareTheFile<kHelperRegisters, kConsumerRegisters, kConsumerRegisters>);

struct Arguments {
  Params params;
  Scales scales;
};

#ifdef __CUDA_ARCH__
template <bool kHasBlocks>
__device__ __forceinline__ void run_consumer(const Arguments& arguments, Memory& shared,
                                             int consumer) {
  TileReader tiles(arguments.params);
  MmaLoop<kHasBlocks> mma(arguments.scales, shared, consumer);
  Epilogue epilogue(arguments.params, arguments.scales, shared, consumer);
  for (Tile tile; tiles.next(shared, tile);) {
    if (block_col() >= tile.n) {
      mma.skip(tile);
      continue;
    }
    TileSums sums;
    mma.multiply(tile, borrows_stage(arguments.params, tile), sums);
    epilogue.store<kHasBlocks>(tile, mma.last_slot(), sums);
  }
}
#endif

template <bool kHasBlocks>
__global__ void __cluster_dims__(kClusterSize) __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Arguments arguments) {
#ifdef __CUDA_ARCH__  // the host's pass lacks the MMA shapes
  Memory& shared = enter_block<Memory>(arguments.params, {/*warps=*/1, /*arrivals=*/kWarpSize});
  const int warpgroup = my_warpgroup();
  if (is_helper(warpgroup)) {
    cutlass::arch::warpgroup_reg_dealloc<kHelperRegisters>();
    run_helpers<e4m3, Major::K, Major::K>(arguments.params, shared, [&] {
      Storer(arguments.params, arguments.scales, shared).run();
    });
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    run_consumer<kHasBlocks>(arguments, shared, warpgroup - 1);
  }
  leave_block();
#endif
}

void launch(const Job& job) {
  const Arguments arguments{prepare(job, {kBoxSize, kBoxSize, true}), Scales::of(job.launch)};
  const bool has_blocks = job.launch.scales->scaling == GMM_PER_BLOCK;
  launch_clusters<Memory>(job, has_blocks ? gemm_kernel<true> : gemm_kernel<false>, kThreads,
                          arguments);
}

void preload_both() {
  preload(gemm_kernel<true>);
  preload(gemm_kernel<false>);
}

Listing list(const char* name, int rows) {
  gmm_kernel kernel = describe_sm90<e4m3>(name, rows);
  kernel.a.layout = GMM_ROW_MAJOR;
  kernel.b.layout = GMM_COLUMN_MAJOR;
  return {kernel, {launch, preload_both}};
}

}  // namespace
}  // namespace groupmm::sm90::fp8

namespace groupmm {

std::vector<Listing> list_sm90_fp8() {
  using sm90::fp8::list;
  return {list("sm90_e4m3_256x256x128", 256), list("sm90_e4m3_128x256x128", 128)};
}

}  // namespace groupmm
