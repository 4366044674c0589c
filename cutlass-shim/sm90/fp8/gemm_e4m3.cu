// The Hopper kernel for FP8, with tensor, row or block scales.
// build: target=sm90a registers=168 slow
#include "../roles.cuh"
#include "epilogue.cuh"
#include "mainloop.cuh"

namespace groupmm::sm90::fp8 {
namespace {

constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
static_assert(kFitsRegisterFile<kProducerRegisters, kConsumerRegisters, kConsumerRegisters>);

struct Arguments {
  Params params;
  Scales scales;
};

#ifdef __CUDA_ARCH__
template <bool kHasBlockScales>
__device__ __forceinline__ void run_consumer(const Arguments& arguments, Fp8Storage& shared,
                                             int consumer) {
  TileReader tiles(arguments.params);
  Mainloop<kHasBlockScales> mainloop(arguments.scales, shared, consumer);
  Epilogue epilogue(arguments.params, arguments.scales, shared, consumer);
  for (Tile tile; tiles.next(shared, tile);) {
    if (cta_col() >= tile.n) {
      mainloop.skip(tile);
      continue;
    }
    TileAccumulators acc;
    mainloop.multiply(tile, borrows_stage(arguments.params, tile), acc);
    epilogue.store<kHasBlockScales>(tile, mainloop.last_stage(), acc);
  }
}
#endif

template <bool kHasBlockScales>
__global__ void __cluster_dims__(kClusterSize) __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Arguments arguments) {
#ifdef __CUDA_ARCH__  // The host pass lacks the MMA shapes.
  Fp8Storage& shared =
      enter_cta<Fp8Storage>(arguments.params, {/*warps=*/1, /*arrivals=*/kWarpSize});
  const int warpgroup = my_warpgroup();
  if (is_producer(warpgroup)) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    run_producer<e4m3, Major::K, Major::K>(arguments.params, shared, [&] {
      StoreWarp(arguments.params, arguments.scales, shared).run();
    });
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    run_consumer<kHasBlockScales>(arguments, shared, warpgroup - 1);
  }
  leave_cta();
#endif
}

void launch(const Job& job) {
  const Arguments arguments{prepare(job, {kBoxSize, kBoxSize, true}), Scales::of(job.gemm())};
  const bool has_block_scales = arguments.scales.scaling == Scaling::kBlock;
  launch_clusters<Fp8Storage>(job, has_block_scales ? gemm_kernel<true> : gemm_kernel<false>,
                              kThreads, arguments);
}

void preload_both() {
  preload(gemm_kernel<true>);
  preload(gemm_kernel<false>);
}

Kernel instance(int rows) {
  Kernel kernel = describe_dense<e4m3>("", rows);
  kernel.inputs = scaled_formats(GMM_E4M3, {Scaling::kTensor, Scaling::kRow, Scaling::kBlock});
  kernel.outputs = kDtypeSet<bf16, f16, f32>;
  kernel.features =
      GMM_TAKES_RAGGED_ROWS | kLinearEpilogue | GMM_TAKES_OPERAND_LISTS | kAnyColumnScales;
  kernel.a.layout = GMM_ROW_MAJOR;
  kernel.b.layout = GMM_COLUMN_MAJOR;
  kernel.launch = launch;
  kernel.preload = preload_both;
  return kernel;
}

std::vector<Kernel> kernels(unsigned /*architecture*/) { return {instance(256), instance(128)}; }

const Registration registration({.order = 22, .run_on_hardware = {90}, .kernels = kernels});

}  // namespace
}  // namespace groupmm::sm90::fp8
