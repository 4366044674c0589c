// Each type has a file, so that they compile in parallel.
#include "gemm.cuh"

namespace groupmm::decode::stream_k {
const Registration e4m3_kernels({.order = 84, .run_on_hardware = {90}, .kernels = kernels<e4m3>});
}  // namespace groupmm::decode::stream_k
