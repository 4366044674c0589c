// The kernels for large groups on GPUs with 99 KiB of shared memory: sm86, sm89 and sm120.
// Hopper never chooses them, but keeps them so that they can be tested and measured there.
// build: unused=100..119 slow
#include "gemm.cuh"

namespace groupmm::sm80 {
namespace {

std::vector<Kernel> kernels(unsigned /*architecture*/) {
  return {instance<Config<bf16, 128, 256, 32, /*stages=*/4>>(/*macs_per_cycle=*/1090),
          instance<Config<f16, 128, 256, 32, /*stages=*/4>>(/*macs_per_cycle=*/1090)};
}

const Registration registration({.order = 11, .run_on_hardware = {90}, .kernels = kernels});

}  // namespace
}  // namespace groupmm::sm80
