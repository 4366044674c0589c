// The Hopper kernel for an expert's first product with its activation, and for the product that
// leads back to it with the activation's derivative.
#pragma once

#include "../mma.cuh"  // first: it enables CuTe's extended MMA shapes

#include "../roles.cuh"
#include "activator.cuh"

namespace groupmm::sm90::activated {

constexpr int kThreads = sm90::kThreads + kWarpgroupSize;
constexpr int kTallestMma = 192;
constexpr int kHelperRegisters = 40, kConsumerRegisters = 184, kActivatorRegisters = 104;
static_assert(
    kShareTheFile<kHelperRegisters, kConsumerRegisters, kConsumerRegisters, kActivatorRegisters>);

struct Arguments {
  Params params;
  gmm_activating activating;
};

template <class Input, Major kMajorB>
__global__ void __cluster_dims__(kClusterSize) __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Arguments arguments) {
#ifdef __CUDA_ARCH__  // the host's pass lacks the MMA shapes
  const Params& params = arguments.params;
  constexpr int kActivatorWarps = kWarpgroupSize / kWarpSize;
  Shared& shared = enter_block(params, {kActivatorWarps, kActivatorWarps});
  const int warpgroup = my_warpgroup();
  if (is_helper(warpgroup)) {
    cutlass::arch::warpgroup_reg_dealloc<kHelperRegisters>();
    run_helpers<Input, Major::K, kMajorB>(params, shared, [] {});
  } else if (warpgroup <= kConsumers) {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    run_consumer<Input, Major::K, kMajorB, Handover<Input>, kTallestMma>(params, shared,
                                                                         warpgroup - 1);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kActivatorRegisters>();
    Activator<Input>(params, arguments.activating, shared).run();
  }
  leave_block();
#endif
}

}  // namespace groupmm::sm90::activated

namespace groupmm {

template <class Input>
void Sm90Activated<Input>::launch(const Job& job) {
  using namespace sm90;
  const gmm_activating& activating = *job.launch.activating;
  activated::Arguments arguments{prepare(job, {0, kRowStep}), activating};
  if (activating.activation.gating == GMM_HALVES && !activating.is_backward) {
    arguments.params.gates = activating.width;
  }
  const auto kernel = job.launch.b.layout == GMM_COLUMN_MAJOR
                          ? activated::gemm_kernel<Input, Major::K>
                          : activated::gemm_kernel<Input, Major::MN>;
  launch_clusters(job, kernel, activated::kThreads, arguments);
}

template <class Input>
void Sm90Activated<Input>::preload() {
  groupmm::preload(sm90::activated::gemm_kernel<Input, sm90::Major::K>);
  groupmm::preload(sm90::activated::gemm_kernel<Input, sm90::Major::MN>);
}

}  // namespace groupmm
