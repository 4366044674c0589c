// The instances with mma.sync, for every GPU.
#include "gemm.cuh"
#include "warp_mma.cuh"

namespace groupmm::decode::round_robin {
const Registration sm80_kernels({.order = 87,
                                 .run_on_hardware = {90},
                                 .kernels = kernels<WarpMma, 1900>});
}  // namespace groupmm::decode::round_robin
