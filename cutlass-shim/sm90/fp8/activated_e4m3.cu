// The Hopper kernel for an FP8 layer's first GEMM. It applies the activation, and quantises that
// for the second GEMM.
// build: target=sm90a registers=168 slow
#include "activation_epilogue.cuh"
#include "gemm.cuh"

namespace groupmm::sm90::fp8 {
namespace {

struct ActivatedArguments : Arguments {
  QuantizedActivations activations;
};

__global__ void __cluster_dims__(kClusterSize) __launch_bounds__(kThreads, 1)
    activated_kernel(const __grid_constant__ ActivatedArguments arguments) {
#ifdef __CUDA_ARCH__  // The host pass lacks the MMA shapes.
  if (threadIdx.x == 0) shared_storage<ActivatedStorage>().init_barrier();
  run_cta<ActivatedStorage>(arguments, [&](ActivatedStorage& shared, int consumer) {
    const Params& params = arguments.params;
    TileReader tiles(params);
    Mainloop<true> mainloop(arguments.scales, shared, consumer);
    Epilogue epilogue(params, arguments.scales, shared, consumer);
    const ActivationEpilogue activation(params, arguments.activations, shared);
    const auto keeps_last_stage = [](const Tile& tile) {
      return cta_col() < tile.n && tile.k > 0 && has_second_subtile(tile);
    };
    // The accumulators leave room for a tile only in this form.
    for (TileInLanes in_lanes; (in_lanes = tiles.next(shared)).is_work();) {
      if (const Tile tile = in_lanes.gathered(); cta_col() < tile.n) {
        TileAccumulators acc;
        mainloop.multiply(tile, keeps_last_stage(tile), acc);
        activation.wait_for_readers();
        epilogue.store<true, /*kAlwaysStages=*/true>(tile, mainloop.last_stage(), acc);
      } else {
        mainloop.skip(tile);
        activation.wait_for_readers();
      }
      const Tile tile = in_lanes.gathered();
      activation.run(tile, mainloop.last_stage(), arguments.scales.output_is_f16);
      if (keeps_last_stage(tile)) mainloop.release_last_stage();
      __syncwarp();  // Otherwise ptxas doubts that the warp has converged, and spills.
    }
  });
#endif
}

void launch(const Job& job) {
  const gmm_gemm& gemm = job.gemm();
  const gmm_activation& activation = *gemm.epilogue.activation;
  expect_dtype(gemm.epilogue.token_dtype, kDtypeSet<bf16, f16>, "the tokens");
  // The tail's tiles have K = 0, and would stage their rows in a stage that is being loaded.
  if (!gemm.epilogue.keep_tail) throw std::invalid_argument("activations have no tail");
  ActivatedArguments arguments{{prepare(job, {0, kBoxSize}), Scales::of(gemm)},
                               {activation.formula, gemm.d.scales.first}};
  arguments.scales.output_is_f16 = gemm.epilogue.token_dtype == GMM_F16;
  if (activation.formula.gating == GMM_HALVES) arguments.params.cta_gate_cols = activation.width;
  launch_clusters<ActivatedStorage>(job, activated_kernel, kThreads, arguments);
}

Kernel instance(int rows) {
  Kernel kernel = describe("_activated", rows);
  kernel.operation = GMM_ACTIVATED_GEMM;
  kernel.inputs = scaled_formats(GMM_E4M3, {Scaling::kBlock});
  kernel.outputs = kDtypeSet<e4m3>;
  kernel.d = {.layout = GMM_ROW_MAJOR, .contiguous_multiple = GMM_BLOCK};
  kernel.launch = launch;
  kernel.preload = [] { preload(activated_kernel); };
  return kernel;
}

std::vector<Kernel> kernels(unsigned /*architecture*/) { return {instance(256), instance(128)}; }

const Registration registration({.order = 22, .run_on_hardware = {90}, .kernels = kernels});

}  // namespace
}  // namespace groupmm::sm90::fp8
