#include "copy.cuh"

#include <algorithm>

#include "launch.cuh"
#include "tile.cuh"

namespace groupmm {
namespace {

constexpr int64_t kThreads = 256, kMostCtas = 4096;

struct CopyParams {
  gmm_strided_copy copy;
  int64_t elements;
};

template <class Word>
__global__ void copy_kernel(GROUPMM_GRID_CONSTANT CopyParams params) {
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

auto kernel_for(unsigned element_bytes) {
  if (element_bytes == 1) return copy_kernel<uint8_t>;
  if (element_bytes == 2) return copy_kernel<uint16_t>;
  if (element_bytes == 4) return copy_kernel<uint32_t>;
  if (element_bytes == 8) return copy_kernel<uint64_t>;
  throw std::invalid_argument("no kernel copies elements of this size");
}

}  // namespace

void copy_strided(const gmm_strided_copy& copy, Stream stream) {
  int64_t elements = 1;
  for (unsigned axis = 0; axis < copy.rank; ++axis) elements *= copy.shape[axis];
  const unsigned ctas = std::min(ceil_div(elements, kThreads), kMostCtas);
  enqueue(stream, kernel_for(copy.element_bytes), {ctas, kThreads}, CopyParams{copy, elements});
}

void preload_copy() {
  for (const unsigned bytes : {1, 2, 4, 8}) preload(kernel_for(bytes));
}

}  // namespace groupmm
