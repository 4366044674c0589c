// One type to a file, so that they compile side by side.
#define GROUPMM_SM80(rows, cols, depth, stages, rate) \
  template struct Sm80Gemm<f16, rows, cols, depth, stages>;
#include "gemm.cuh"
