#include "multi_tensor_gemm.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

namespace {

bool is_present(TensorHandle tensor) { return tensor->rows > 0 && tensor->columns > 0; }

groupmm_tensor matrix(TensorHandle tensor, bool transposed) {
  const auto& [data, rows, columns, dtype, device] = *tensor;
  if (transposed) return {data, dtype, 2, {columns, rows}, {1, columns}};
  return {data, dtype, 2, {rows, columns}, {columns, 1}};
}

groupmm_tensor row(TensorHandle tensor) {
  return {tensor->data, tensor->dtype, 1, {tensor->rows * tensor->columns}, {1}};
}

groupmm_operand list(const std::vector<groupmm_tensor>& tensors) {
  return {{}, tensors.data(), static_cast<int64_t>(tensors.size())};
}

void require(groupmm_status status) {
  if (status != GROUPMM_OK) throw std::runtime_error(groupmm_last_error());
}

}  // namespace

// A split accumulator is only for FP8.
void multi_tensor_gemm(const TensorHandle* A, const TensorHandle* B, TensorHandle* D,
                       const TensorHandle* bias, TensorHandle* pre_gelu_out, int num_gemms,
                       bool transa, bool transb, bool grad, TensorHandle* workspace,
                       bool accumulate, bool /*use_split_accumulator*/, int math_sm_count,
                       void* stream) {
  if (num_gemms <= 0) return;
  if (std::any_of(pre_gelu_out, pre_gelu_out + num_gemms, is_present)) {
    throw std::runtime_error("`pre_gelu_out` is not supported");
  }

  std::vector<groupmm_tensor> lefts, rights, outputs, biases, summed;
  for (int i = 0; i < num_gemms; ++i) {
    lefts.push_back(matrix(B[i], transb));
    rights.push_back(matrix(A[i], transa));
    outputs.push_back(matrix(D[i], false));
    if (is_present(bias[i])) {
      biases.push_back(row(bias[i]));
      summed.push_back(matrix(B[i], false));
    }
  }

  groupmm_problem gemm = GROUPMM_PROBLEM_INIT;
  gemm.form = GROUPMM_LIST;
  gemm.device = D[0]->device;
  gemm.a = list(lefts);
  gemm.b = list(rights);
  gemm.out = list(outputs);
  if (!grad) gemm.bias = list(biases);

  groupmm_options options = GROUPMM_OPTIONS_INIT;
  options.accumulate = accumulate;
  options.max_sms = math_sm_count;

  // One stream orders both calls, so they can share their workspace.
  const Tensor& buffer = *workspace[0];
  require(groupmm_run(&gemm, &options, buffer.data, buffer.columns, stream));
  if (grad) {
    groupmm_problem bias_gradient = GROUPMM_PROBLEM_INIT;
    bias_gradient.form = GROUPMM_COLUMN_SUMS;
    bias_gradient.device = gemm.device;
    bias_gradient.a = list(summed);
    bias_gradient.out = list(biases);
    options.accumulate = false;
    require(groupmm_run(&bias_gradient, &options, buffer.data, buffer.columns, stream));
  }
}
