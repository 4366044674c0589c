// The kernels for quantised weights beside bf16. They are slow to compile.
// build: slow
#include "kernels.cuh"

namespace groupmm::decode {
const Registration quantized_bf16_kernels({.order = 82,
                                           .interpreted = {0x90a, 0x942, 0x950},
                                           .kernels = quantized_kernels<bf16>});
}  // namespace groupmm::decode
