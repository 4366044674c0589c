// The kernels for small problems, and the one for TF32. All fit in 99 KiB of shared memory.
// build: slow
#include "gemm.cuh"

namespace groupmm::sm80 {
namespace {

std::vector<Kernel> kernels(unsigned /*architecture*/) {
  return {instance<Config<bf16, 64, 128, 64, /*stages=*/3>>(/*macs_per_cycle=*/1250),
          instance<Config<f16, 64, 128, 64, /*stages=*/3>>(/*macs_per_cycle=*/1250),
          instance<Config<f32, 128, 256, 16, /*stages=*/4>>(/*macs_per_cycle=*/500)};
}

const Registration registration({.order = 12, .run_on_hardware = {90}, .kernels = kernels});

}  // namespace
}  // namespace groupmm::sm80
