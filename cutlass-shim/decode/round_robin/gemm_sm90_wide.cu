// Hopper's instances for short groups. They have more threads, and so fewer registers for each.
// build: target=sm90a registers=96
#include "gemm.cuh"
#include "warpgroup_mma.cuh"

namespace groupmm::decode::round_robin {
const Registration sm90_wide_kernels({.order = 85,
                                      .run_on_hardware = {90},
                                      .kernels = kernels<WarpgroupMma<4>, 4350>});
}  // namespace groupmm::decode::round_robin
