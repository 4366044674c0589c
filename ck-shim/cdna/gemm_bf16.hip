// The tuned kernels for bf16, in a file of their own because they are slow to compile.
#define GROUPMM_INPUT bf16
#include "gemm.cuh"
