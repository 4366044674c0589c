// Each type has a file, so that they compile in parallel.
// build: target=sm90a registers=128
#include "gemm.cuh"  // first, as it says

#include "../gatherer.cuh"

namespace groupmm::sm90::activated {
const Registration registration({.order = 23,
                                 .run_on_hardware = {90},
                                 .kernels = kernels<bf16, Gather::kA>});
}  // namespace groupmm::sm90::activated
