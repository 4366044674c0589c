// The kernels for large groups. Their stages need 144 KiB, which sm86, sm89 and sm120 lack.
// build: unused=120.. slow
#include "gemm.cuh"

namespace groupmm::sm80 {
namespace {

std::vector<Kernel> kernels(unsigned /*architecture*/) {
  return {instance<Config<bf16, 128, 256, 64, /*stages=*/3>>(/*macs_per_cycle=*/1100),
          instance<Config<f16, 128, 256, 64, /*stages=*/3>>(/*macs_per_cycle=*/1100)};
}

const Registration registration({.order = 10, .run_on_hardware = {90}, .kernels = kernels});

}  // namespace
}  // namespace groupmm::sm80
