// Packs and unpacks the rare N-D operand whose leading dimensions have no single stride.
#include <algorithm>

#include "families.cuh"

namespace groupmm {
namespace {

constexpr int64_t kThreads = 256, kMaxBlocks = 4096;

struct CopyParams {
  gmm_strided_copy copy;
  int64_t elements;
};

template <class Word>
__global__ void copy_kernel(GROUPMM_IN_PLACE CopyParams params) {
  const gmm_strided_copy& copy = params.copy;
  const int64_t first = blockIdx.x * kThreads + threadIdx.x;
  for (int64_t index = first; index < params.elements; index += gridDim.x * kThreads) {
    int64_t rest = index, to = 0, from = 0;
    for (int axis = copy.rank - 1; axis >= 0; --axis) {
      const int64_t at = rest % copy.shape[axis];
      rest /= copy.shape[axis];
      to += at * copy.to_strides[axis];
      from += at * copy.from_strides[axis];
    }
    static_cast<Word*>(copy.to)[to] = static_cast<const Word*>(copy.from)[from];
  }
}

}  // namespace

void copy_strided(const gmm_strided_copy& copy, Stream stream) {
  int64_t elements = 1;
  for (unsigned axis = 0; axis < copy.rank; ++axis) elements *= copy.shape[axis];
  const unsigned blocks = std::min(ceil_div(elements, kThreads), kMaxBlocks);
  const auto kernel = copy.element_bytes == 2 ? copy_kernel<uint16_t> : copy_kernel<uint32_t>;
  enqueue(stream, kernel, {blocks, kThreads}, CopyParams{copy, elements});
}

void preload_copy() {
  preload(copy_kernel<uint16_t>);
  preload(copy_kernel<uint32_t>);
}

}  // namespace groupmm
