// The tuned kernels for f16, in a file of their own because they are slow to compile.
#define GROUPMM_INPUT f16
#include "gemm.cuh"
