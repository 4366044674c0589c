// The small-M kernels, for segments and for groups of a few rows.
#include "small_m/gemm.cuh"

namespace groupmm::small_m {
namespace {

// A 16-bit instance is listed as a tuned kernel, and again as a fallback that takes any strides.
std::vector<Kernel> kernels(unsigned architecture) {
  const std::string tuned = architecture_name(architecture) + "_";
  return {
      // Input, tile M and N, MMA k-steps, waves, CTAs per CU; then MACs per cycle.
      instance<Config<bf16, 32, 32, 2, 4, 2>>(tuned, 700, /*is_tuned=*/true),
      instance<Config<f16, 32, 32, 2, 4, 2>>(tuned, 700, /*is_tuned=*/true),
      instance<Config<bf16, 32, 32, 2, 4, 2>>("fallback_", 700, /*is_tuned=*/false),
      instance<Config<f16, 32, 32, 2, 4, 2>>("fallback_", 700, /*is_tuned=*/false),
      instance<Config<f32, 32, 32, 2, 4, 2>>("fallback_", 400, /*is_tuned=*/false),
  };
}

const Registration registration({.order = 40,
                                 .interpreted = {0x90a, 0x942, 0x950},
                                 .kernels = kernels});

}  // namespace
}  // namespace groupmm::small_m
