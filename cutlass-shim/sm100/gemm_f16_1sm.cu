// These are slow to compile, so they are spread over four files.
// build: target=sm100 slow
#include "gemm.cuh"

namespace groupmm::sm100 {
const Registration registration({.order = 30, .run_on_hardware = {}, .kernels = kernels<f16, 1>});
}  // namespace groupmm::sm100
