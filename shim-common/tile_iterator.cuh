// How the fallback kernels load an operand: single elements, through registers, at any strides.
#pragma once

#include "operand.cuh"

namespace groupmm::fallback {

// Walks `kRows` rows along K, a k-block at a time, and reads nothing outside them. The rows are M
// for A, and N for B.
template <class Input, int kRows, int kBlockK_, int kThreads>
class TileIterator {
 public:
  static constexpr int kBlockK = kBlockK_;

  // `operand` has K as its columns.
  __device__ TileIterator(Matrix<const Input> operand, int rows)
      // Neighbouring threads follow the shorter stride, so that their loads coalesce.
      : along_k_(operand.col_stride <= operand.row_stride),
        rows_(rows),
        next_(&operand(row(), k())),
        element_stride_(along_k_ ? kRowStep * operand.row_stride : kKStep * operand.col_stride),
        k_block_stride_(kBlockK * operand.col_stride) {}

  // Fetches the next k-block, padded with zeros where `k_left` or the rows run out.
  __device__ __forceinline__ void load_global(int k_left) {
    load_global(k_left, [](int) { return 0; });
  }

  // The same, but this thread's element `i` lies `shift(i)` further on.
  template <class Shift>
  __device__ __forceinline__ void load_global(int k_left, Shift shift) {
    const int spare_rows = rows_ - row(), spare_k = k_left - k();
    int count = along_k_ ? ceil_div(spare_rows, kRowStep) : ceil_div(spare_k, kKStep);
    if (spare_rows <= 0 || spare_k <= 0) count = 0;
    const Input* element = next_;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i, element += element_stride_) {
      held_[i] = i < count ? element[shift(i)] : Input(0.f);
    }
    next_ += k_block_stride_;
  }

  template <class SmemTile>
  __device__ __forceinline__ void store_shared(SmemTile&& smem) const {
    using Math = typename std::remove_reference_t<SmemTile>::value_type;
    if (along_k_) {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) smem(row() + i * kRowStep, k()) = Math(held_[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) smem(row(), k() + i * kKStep) = Math(held_[i]);
    }
  }

 protected:
  static constexpr int kPerThread = kRows * kBlockK / kThreads;

  __device__ int row_of(int element) const { return row() + along_k_ * element * kRowStep; }

 private:
  static constexpr int kRowStep = kThreads / kBlockK, kKStep = kThreads / kRows;

  __device__ int row() const { return along_k_ ? threadIdx.x / kBlockK : threadIdx.x % kRows; }
  __device__ int k() const { return along_k_ ? threadIdx.x % kBlockK : threadIdx.x / kRows; }

  bool along_k_;
  int rows_;
  const Input* next_;
  int64_t element_stride_, k_block_stride_;
  Input held_[kPerThread];
};

// Calls `multiply` with the whole CTA for each k-block, once both operands of it are in shared
// memory. `smem_a` and `smem_b` give the memory of stage 0 or 1.
template <class Iterator, class SmemA, class SmemB, class Multiply>
__device__ __forceinline__ void run_mainloop(Iterator& a, Iterator& b, int k, SmemA smem_a,
                                             SmemB smem_b, Multiply multiply) {
  a.load_global(k);
  b.load_global(k);
  // Two stages need one barrier for each k-block: a stage is rewritten only after the next k-block.
  for (int left = k, stage = 0; left > 0; stage ^= 1) {
    a.store_shared(smem_a(stage));
    b.store_shared(smem_b(stage));
    __syncthreads();
    left -= Iterator::kBlockK;
    a.load_global(left);
    b.load_global(left);
    multiply(smem_a(stage), smem_b(stage));
  }
}

}  // namespace groupmm::fallback
