// Each type has a file, so that they compile in parallel.
// build: target=sm90a slow
#include "kernels.cuh"

namespace groupmm::decode {
const Registration pipelined({.order = 81, .run_on_hardware = {90}, .kernels = sm90_kernels<bf16>});
const Registration gemvs({.order = 83,
                          .run_on_hardware = {90},
                          .kernels = sm90_gemv_kernels<bf16>});
}  // namespace groupmm::decode
