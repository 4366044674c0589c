// Each type has a file, so that they compile in parallel.
// build: slow
#include "kernels.cuh"

namespace groupmm::decode {
const Registration pipelined({.order = 80, .run_on_hardware = {90}, .kernels = sm80_kernels<bf16>});
const Registration gemvs({.order = 82,
                          .run_on_hardware = {90},
                          .kernels = sm80_gemv_kernels<bf16>});
}  // namespace groupmm::decode
