// Hopper's instances for long groups.
// build: target=sm90a registers=128
#include "gemm.cuh"
#include "warpgroup_mma.cuh"

namespace groupmm::decode::round_robin {
const Registration sm90_tall_kernels({.order = 86,
                                      .run_on_hardware = {90},
                                      .kernels = kernels<WarpgroupMma<3>, 3250>});
}  // namespace groupmm::decode::round_robin
