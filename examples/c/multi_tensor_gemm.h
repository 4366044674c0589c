// A function with the arguments of Transformer Engine's `nvte_multi_tensor_gemm`, on groupmm.
#pragma once

#include <groupmm.h>

// What Transformer Engine's handle tells of a tensor, which is dense and row-major.
struct Tensor {
  void* data;
  int64_t rows, columns;
  groupmm_dtype dtype;
  groupmm_device device;
};

using TensorHandle = const Tensor*;

// D[i] = op(B[i]) * op(A[i]) + bias[i], in one launch on `stream`. With `grad`, bias[i] receives
// the column sums of B[i] instead. An empty tensor is absent. The first workspace counts its bytes
// in `columns`. Throws std::runtime_error.
void multi_tensor_gemm(const TensorHandle* A, const TensorHandle* B, TensorHandle* D,
                       const TensorHandle* bias, TensorHandle* pre_gelu_out, int num_gemms,
                       bool transa, bool transb, bool grad, TensorHandle* workspace,
                       bool accumulate, bool use_split_accumulator, int math_sm_count,
                       void* stream);
