// The Hopper kernel for GEMMs with a fused activation: an expert's first GEMM in the forward pass,
// and in the backward pass the GEMM that is followed by the activation's derivative.
#pragma once

#include "../mainloop.cuh"  // first: it enables CuTe's extended MMA shapes

#include "../roles.cuh"
#include "epilogue.cuh"

namespace groupmm::sm90::activated {

constexpr int kThreads = sm90::kThreads + kWarpgroupSize;
constexpr int kMaxMmaRows = 192;
constexpr int kProducerRegisters = 40, kConsumerRegisters = 184, kEpilogueRegisters = 104;
static_assert(kFitsRegisterFile<kProducerRegisters, kConsumerRegisters, kConsumerRegisters,
                                kEpilogueRegisters>);

struct Arguments {
  Params params;
  gmm_activation activation;
};

template <class Input, Major kMajorB>
__global__ void __cluster_dims__(kClusterSize) __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Arguments arguments) {
#ifdef __CUDA_ARCH__  // The host pass lacks the MMA shapes.
  const Params& params = arguments.params;
  constexpr int kEpilogueWarps = kWarpgroupSize / kWarpSize;
  SharedStorage& shared = enter_cta(params, {kEpilogueWarps, kEpilogueWarps});
  const int warpgroup = my_warpgroup();
  if (is_producer(warpgroup)) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    run_producer<Input, Major::K, kMajorB>(params, shared, [] {});
  } else if (warpgroup <= kConsumers) {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    run_consumer<Input, Major::K, kMajorB, StagedEpilogue<Input>, kMaxMmaRows>(params, shared,
                                                                               warpgroup - 1);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kEpilogueRegisters>();
    ActivationEpilogue<Input>(params, arguments.activation, shared).run();
  }
  leave_cta();
#endif
}

template <class Input>
void launch(const Job& job) {
  const gmm_activation& activation = *job.gemm().epilogue.activation;
  Arguments arguments{prepare(job, {0, kRowMultiple}), activation};
  if (activation.formula.gating == GMM_HALVES && !activation.is_backward) {
    arguments.params.gate_cols = activation.width;
  }
  const auto kernel = job.gemm().b.layout == GMM_COLUMN_MAJOR ? gemm_kernel<Input, Major::K>
                                                              : gemm_kernel<Input, Major::MN>;
  launch_clusters(job, kernel, kThreads, arguments);
}

template <class Input>
void preload() {
  groupmm::preload(gemm_kernel<Input, Major::K>);
  groupmm::preload(gemm_kernel<Input, Major::MN>);
}

template <class Input>
std::vector<Kernel> kernels(unsigned /*architecture*/) {
  Kernel kernel = describe_dense<Input>("_activated", 256);
  kernel.operation = GMM_ACTIVATED_GEMM;
  kernel.outputs = kDtypeSet<Input>;
  kernel.features =
      GMM_TAKES_RAGGED_ROWS | GMM_TAKES_OPERAND_LISTS | GMM_TAKES_BIAS | GMM_TAKES_HIDDEN;
  kernel.a = {.layout = GMM_ROW_MAJOR};
  kernel.d = {.layout = GMM_ROW_MAJOR, .contiguous_multiple = kVectorCols};
  kernel.launch = launch<Input>;
  kernel.preload = preload<Input>;
  return {kernel};
}

}  // namespace groupmm::sm90::activated
