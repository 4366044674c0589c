// The Hopper kernel for GEMMs with a fused activation: an expert's first GEMM in the forward pass,
// and in the backward pass the GEMM that is followed by the activation's derivative.
#pragma once

#include "../mainloop.cuh"  // first: it enables CuTe's extended MMA shapes

#include "../roles.cuh"
#include "epilogue.cuh"

namespace groupmm::sm90::activated {

constexpr int kThreads = sm90::kThreads + kWarpgroupSize;
constexpr int kMaxMmaRows = 192;

struct Arguments {
  Params params;
  gmm_activation activation;
};

template <class Input, Major kMajorB, Gather kGather>
__global__ void __cluster_dims__(kClusterSize) __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Arguments arguments) {
#ifdef __CUDA_ARCH__  // The host pass lacks the MMA shapes.
  constexpr int kProducerRegisters = kGather == Gather::kNone ? 40 : 56;
  constexpr int kConsumerRegisters = kGather == Gather::kNone ? 184 : 176, kEpilogueRegisters = 104;
  static_assert(kFitsRegisterFile<kProducerRegisters, kConsumerRegisters, kConsumerRegisters,
                                  kEpilogueRegisters>);
  const Params& params = arguments.params;
  constexpr int kEpilogueWarps = kWarpgroupSize / kWarpSize;
  SharedStorage& shared =
      enter_cta(params, {kEpilogueWarps, kEpilogueWarps}, kGatherWarps<kGather, Major::K>);
  const int warpgroup = my_warpgroup();
  if (is_producer(warpgroup)) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    run_producer<Input, Major::K, kMajorB, kGather>(params, shared, [] {});
  } else if (warpgroup <= kConsumers) {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    run_consumer<Input, Major::K, kMajorB, kGather, StagedEpilogue<Input, kGather>, kMaxMmaRows>(
        params, shared, warpgroup - 1);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<kEpilogueRegisters>();
    ActivationEpilogue<Input, kGather>(params, arguments.activation, shared).run();
  }
  leave_cta();
#endif
}

template <class Input, Gather kGather>
void launch(const Job& job) {
  const gmm_activation& activation = *job.gemm().epilogue.activation;
  Arguments arguments{prepare(job, {0, kRowMultiple}), activation};
  if (activation.formula.gating == GMM_HALVES && !activation.is_backward) {
    arguments.params.gate_cols = activation.width;
  }
  const auto kernel = job.gemm().b.layout == GMM_COLUMN_MAJOR
                          ? gemm_kernel<Input, Major::K, kGather>
                          : gemm_kernel<Input, Major::MN, kGather>;
  launch_clusters(job, kernel, kThreads, arguments);
}

template <class Input, Gather kGather>
void preload() {
  groupmm::preload(gemm_kernel<Input, Major::K, kGather>);
  groupmm::preload(gemm_kernel<Input, Major::MN, kGather>);
}

template <class Input, Gather kGather = Gather::kNone>
std::vector<Kernel> kernels(unsigned /*architecture*/) {
  constexpr bool kGathers = kGather != Gather::kNone;
  Kernel kernel = describe_dense<Input>(kGathers ? "_activated_gather" : "_activated", kMaxRows);
  kernel.operation = GMM_ACTIVATED_GEMM;
  kernel.outputs = kDtypeSet<Input>;
  kernel.features = GMM_TAKES_RAGGED_ROWS | GMM_TAKES_OPERAND_LISTS | GMM_TAKES_HIDDEN |
                    GMM_TAKES_EXTRA_K | (kGathers ? GMM_TAKES_GATHER : GMM_TAKES_BIAS);
  if (kGathers) kernel.macs_per_cycle *= 0.97;
  kernel.a = kGathers ? gathered_rule(GMM_ROW_MAJOR) : gmm_operand_rule{.layout = GMM_ROW_MAJOR};
  kernel.d = {.layout = GMM_ROW_MAJOR, .contiguous_multiple = kVectorCols};
  kernel.launch = launch<Input, kGather>;
  kernel.preload = preload<Input, kGather>;
  return {kernel};
}

}  // namespace groupmm::sm90::activated
