#include "gemm.cuh"

namespace groupmm {

#define GROUPMM_SHORT(rows, cols, steps, warps, blocks, rate)         \
  template struct SmallMGemm<bf16, rows, cols, steps, warps, blocks>; \
  template struct SmallMGemm<f16, rows, cols, steps, warps, blocks>;
#define GROUPMM_SHORT_F32(rows, cols, steps, warps, blocks, rate) \
  template struct SmallMGemm<f32, rows, cols, steps, warps, blocks>;
#include "kernels.def"

}  // namespace groupmm
