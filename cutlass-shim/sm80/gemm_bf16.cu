// One type to a file, so that they compile side by side.
#define GROUPMM_SM80(rows, cols, depth, stages, rate) \
  template struct Sm80Gemm<bf16, rows, cols, depth, stages>;
#include "gemm.cuh"
