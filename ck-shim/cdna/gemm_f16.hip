// The tuned kernels for f16, in a file of their own because they are slow to compile.
// build: slow
#include "gemm.cuh"

namespace groupmm::cdna {

const Registration registration({.order = 10,
                                 .interpreted = {0x90a, 0x942, 0x950},
                                 .kernels = kernels<f16>});

}  // namespace groupmm::cdna
