// Each type has a file, so that they compile in parallel.
// build: target=sm90a slow
#include "kernels.cuh"

namespace groupmm::decode {
const Registration pipelined({.order = 81, .run_on_hardware = {90}, .kernels = sm90_kernels<f16>});
const Registration gemvs({.order = 83, .run_on_hardware = {90}, .kernels = sm90_gemv_kernels<f16>});
}  // namespace groupmm::decode
