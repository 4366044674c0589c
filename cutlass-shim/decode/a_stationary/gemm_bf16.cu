// build: target=sm90a
#include "gemm.cuh"

namespace groupmm::decode::a_stationary {
const Registration bf16_kernels({.order = 88, .run_on_hardware = {90}, .kernels = kernels<bf16>});
}  // namespace groupmm::decode::a_stationary
