// The Hopper kernel for a weight gradient that gathers one of its operands: an expert layer's
// tokens.
#pragma once

#include "gemm.cuh"  // first, as it says

#include "gatherer.cuh"

namespace groupmm::sm90::gathering {

template <class Input, Gather kGather>
auto kernel_for(bool has_store_warp) {
  return has_store_warp ? gemm_kernel<Input, Major::MN, Major::MN, true, kGather>
                        : gemm_kernel<Input, Major::MN, Major::MN, false, kGather>;
}

template <class Input>
void launch(const Job& job) {
  const gmm_gemm& gemm = job.gemm();
  const auto kernel = gemm.a.row_index ? kernel_for<Input, Gather::kA>(is_16_bit_store(gemm))
                                       : kernel_for<Input, Gather::kB>(is_16_bit_store(gemm));
  launch_clusters(job, kernel, kThreads, prepare_gemm(job));
}

template <class Input>
void preload() {
  for (const bool has_store_warp : {false, true}) {
    groupmm::preload(kernel_for<Input, Gather::kA>(has_store_warp));
    groupmm::preload(kernel_for<Input, Gather::kB>(has_store_warp));
  }
}

template <class Input>
std::vector<Kernel> kernels(unsigned /*architecture*/) {
  Kernel kernel = describe_dense<Input>("_gather", kMaxRows);
  kernel.outputs = kDtypeSet<Input, f32>;
  kernel.features = GMM_TAKES_RAGGED_K | GMM_TAKES_GATHER | GMM_TAKES_ACCUMULATE |
                    GMM_TAKES_OPERAND_LISTS | GMM_TAKES_SPLIT_K;
  kernel.macs_per_cycle *= 0.95;
  kernel.a = gathered_rule(GMM_COLUMN_MAJOR);
  kernel.b = gathered_rule(GMM_ROW_MAJOR);
  kernel.d = {.layout = GMM_ROW_MAJOR, .contiguous_multiple = kChunk};
  kernel.launch = launch<Input>;
  kernel.preload = preload<Input>;
  return {kernel};
}

}  // namespace groupmm::sm90::gathering
