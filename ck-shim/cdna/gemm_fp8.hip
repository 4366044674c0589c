// The tuned kernels for FP8, in a file of their own because they are slow to compile.
// build: slow
#include "gemm.cuh"

namespace groupmm::cdna {
namespace {

// Each architecture's matrix cores read one format, and gfx90a's read none.
std::vector<Kernel> native_kernels(unsigned architecture) {
  if (architecture == 0x942) return fp8_kernels<e4m3_fnuz>(architecture);
  if (architecture == 0x950) return fp8_kernels<e4m3>(architecture);
  return {};
}

const Registration registration({.order = 11,
                                 .interpreted = {0x942, 0x950},
                                 .kernels = native_kernels});

}  // namespace
}  // namespace groupmm::cdna
