// The fallback kernels for small-M groups and for segments.
#include "small_m/gemm.cuh"

namespace groupmm::small_m {
namespace {

// These figures are not fitted. They give it plain ragged rows only where the other fallback
// kernels would leave most of the chip idle.
std::vector<Kernel> kernels(unsigned) {
  // Input, M, N, MMA k-steps, warps and CTAs per SM; then multiply-adds per cycle.
  return {instance<Config<bf16, 16, 32, 2, 8, 2>>("fallback_", 1000, /*is_tuned=*/false),
          instance<Config<f16, 16, 32, 2, 8, 2>>("fallback_", 1000, /*is_tuned=*/false),
          instance<Config<f32, 16, 16, 1, 8, 2>>("fallback_", 320, /*is_tuned=*/false)};
}

const Registration registration({.order = 40, .run_on_hardware = {90}, .kernels = kernels});

}  // namespace
}  // namespace groupmm::small_m
