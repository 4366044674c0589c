// These are slow to compile, so they are spread over four files.
#define GROUPMM_INPUT f16
#define GROUPMM_SMS 2
#include "gemm.cuh"
