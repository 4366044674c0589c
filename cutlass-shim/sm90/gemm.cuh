// The Hopper kernel for GEMMs without an activation, in bf16 and f16: persistent and
// warp-specialised.
#pragma once

#include "mainloop.cuh"  // first: it enables CuTe's extended MMA shapes

#include "epilogue.cuh"
#include "roles.cuh"
#include "store_warp.cuh"

namespace groupmm::sm90 {

// The store warp is used if D has a tensor map and the inputs' type, and is not accumulated into.
template <class Input, Major kMajorA, Major kMajorB, bool kHasStoreWarp,
          Gather kGather = Gather::kNone>
__global__ void __cluster_dims__(kClusterSize) __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH__  // The host pass lacks the MMA shapes.
  constexpr int kProducerRegisters = kGather == Gather::kNone ? 56 : 72;
  constexpr int kConsumerRegisters = kGather == Gather::kNone ? 224 : 216;
  static_assert(kFitsRegisterFile<kProducerRegisters, kConsumerRegisters, kConsumerRegisters>);
  SharedStorage& shared =
      enter_cta(params, {/*warps=*/kHasStoreWarp, /*arrivals=*/1}, kGatherWarps<kGather, kMajorA>);
  const int warpgroup = my_warpgroup();
  if (is_producer(warpgroup)) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    run_producer<Input, kMajorA, kMajorB, kGather>(params, shared, [&] {
      if constexpr (kHasStoreWarp) run_store_warp<kGather>(params, shared);
    });
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    using ChosenEpilogue =
        std::conditional_t<kHasStoreWarp, StagedEpilogue<Input, kGather>, Epilogue<Input, kGather>>;
    run_consumer<Input, kMajorA, kMajorB, kGather, ChosenEpilogue>(params, shared, warpgroup - 1);
  }
  leave_cta();
#endif
}

template <class Input, bool kHasStoreWarp>
auto kernel_for(bool a_is_k_major, bool b_is_k_major) {
  if (a_is_k_major) {
    return b_is_k_major ? gemm_kernel<Input, Major::K, Major::K, kHasStoreWarp>
                        : gemm_kernel<Input, Major::K, Major::MN, kHasStoreWarp>;
  }
  return b_is_k_major ? gemm_kernel<Input, Major::MN, Major::K, kHasStoreWarp>
                      : gemm_kernel<Input, Major::MN, Major::MN, kHasStoreWarp>;
}

inline Params prepare_gemm(const Job& job) {
  const int box_outer = kSwizzleBytes / bytes_of(job.gemm().d.format.element);
  Params params = prepare(job, {box_outer, kRowMultiple});
  params.splits_narrow_tiles = true;
  return params;
}

template <class Input>
void launch(const Job& job) {
  const gmm_gemm& gemm = job.gemm();
  const Params params = prepare_gemm(job);
  const bool has_store_warp = params.d_uses_tma && is_16_bit_store(gemm);
  const auto kernel =
      (has_store_warp ? kernel_for<Input, true>
                      : kernel_for<Input, false>)(gemm.a.layout == GMM_ROW_MAJOR,
                                                  gemm.b.layout == GMM_COLUMN_MAJOR);
  launch_clusters(job, kernel, kThreads, params);
}

template <class Input>
void preload() {
  for (const bool a_is_k_major : {false, true}) {
    for (const bool b_is_k_major : {false, true}) {
      groupmm::preload(kernel_for<Input, true>(a_is_k_major, b_is_k_major));
      groupmm::preload(kernel_for<Input, false>(a_is_k_major, b_is_k_major));
    }
  }
}

template <class Input, int kTileM>
Kernel instance() {
  static_assert(kTileM <= kMaxRows && kTileM % kBoxSize == 0);
  Kernel kernel = describe_dense<Input>("", kTileM);
  kernel.outputs = kDtypeSet<Input, f32>;
  kernel.features =
      kAllForms | kLinearEpilogue | GMM_TAKES_OPERAND_LISTS | GMM_TAKES_SPLIT_K | GMM_TAKES_EXTRA_K;
  kernel.launch = launch<Input>;
  kernel.preload = preload<Input>;
  return kernel;
}

template <class Input>
std::vector<Kernel> kernels(unsigned /*architecture*/) {
  return {instance<Input, 256>(), instance<Input, 128>(), instance<Input, 64>()};
}

}  // namespace groupmm::sm90
