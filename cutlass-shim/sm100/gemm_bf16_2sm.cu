// These are slow to compile, so they are spread over four files.
// build: target=sm100 slow
#include "gemm.cuh"

namespace groupmm::sm100 {
const Registration registration({.order = 31, .run_on_hardware = {}, .kernels = kernels<bf16, 2>});
}  // namespace groupmm::sm100
