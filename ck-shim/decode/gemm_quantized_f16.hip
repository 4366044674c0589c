// The kernels for quantised weights beside f16. They are slow to compile.
// build: slow
#include "kernels.cuh"

namespace groupmm::decode {
const Registration quantized_f16_kernels({.order = 82,
                                          .interpreted = {0x90a, 0x942, 0x950},
                                          .kernels = quantized_kernels<f16>});
}  // namespace groupmm::decode
