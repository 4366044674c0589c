// Each type has a file, so that they compile in parallel.
// build: target=sm90a registers=168 slow
#include "gemm.cuh"

namespace groupmm::sm90::sparse {
const Registration registration({.order = 23, .run_on_hardware = {90}, .kernels = kernels<bf16>});
}  // namespace groupmm::sm90::sparse
