// The Hopper kernel for FP8, with tensor, row or block scales.
// build: target=sm90a registers=168 slow
#include "gemm.cuh"

namespace groupmm::sm90::fp8 {
namespace {

template <bool kHasBlockScales>
__global__ void __cluster_dims__(kClusterSize) __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Arguments arguments) {
#ifdef __CUDA_ARCH__  // The host pass lacks the MMA shapes.
  run_cta<Fp8Storage>(arguments, [&](Fp8Storage& shared, int consumer) {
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
  });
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
  Kernel kernel = describe("", rows);
  kernel.inputs = scaled_formats(GMM_E4M3, {Scaling::kTensor, Scaling::kRow, Scaling::kBlock});
  kernel.outputs = kDtypeSet<bf16, f16, f32>;
  kernel.features |= kLinearEpilogue | kAnyColumnScales;
  kernel.launch = launch;
  kernel.preload = preload_both;
  return kernel;
}

std::vector<Kernel> kernels(unsigned /*architecture*/) { return {instance(256), instance(128)}; }

const Registration registration({.order = 22, .run_on_hardware = {90}, .kernels = kernels});

}  // namespace
}  // namespace groupmm::sm90::fp8
