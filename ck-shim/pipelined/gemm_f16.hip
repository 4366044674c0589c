// The pipelined kernels for f16, in a file of their own because they are slow to compile.
// build: slow
#include "gemm.cuh"

namespace groupmm::pipelined {

const Registration registration({.order = 20,
                                 .interpreted = {0x90a, 0x942, 0x950},
                                 .kernels = kernels<f16>});

}  // namespace groupmm::pipelined
