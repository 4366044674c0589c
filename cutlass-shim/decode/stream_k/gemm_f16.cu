// Each type has a file, so that they compile in parallel.
#include "gemm.cuh"

namespace groupmm::decode::stream_k {
const Registration f16_kernels({.order = 84, .run_on_hardware = {90}, .kernels = kernels<f16>});
}  // namespace groupmm::decode::stream_k
