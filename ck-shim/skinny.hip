// The kernels for gathered rows times a few columns.
#include "small_m/skinny.cuh"

namespace groupmm::skinny {
namespace {

std::vector<Kernel> kernels(unsigned architecture) {
  const std::string name = architecture_name(architecture);
  return {instance<bf16>(name, /*macs_per_cycle=*/125), instance<f16>(name, 125)};
}

const Registration registration({.order = 45,
                                 .interpreted = {0x90a, 0x942, 0x950},
                                 .kernels = kernels});

}  // namespace
}  // namespace groupmm::skinny
