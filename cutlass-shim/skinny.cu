// The kernels for gathered rows times a few columns.
#include "small_m/skinny.cuh"

namespace groupmm::skinny {
namespace {

std::vector<Kernel> kernels(unsigned) {
  return {instance<bf16>("sm80", /*macs_per_cycle=*/250), instance<f16>("sm80", 250)};
}

const Registration registration({.order = 45, .run_on_hardware = {90}, .kernels = kernels});

}  // namespace
}  // namespace groupmm::skinny
