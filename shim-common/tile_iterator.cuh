// The general kernels' operand loader: single elements, through registers, at any strides.
#pragma once

#include "operand.cuh"

namespace groupmm::fallback {

// Walks a `kLines` x depth strip, `kDepth` at a time, and reads nothing outside it.
template <class Input, int kLines, int kDepth, int kThreads>
class TileIterator {
 public:
  static constexpr int kStepDepth = kDepth;

  // `strip` has its lines as rows and its depth as columns.
  __device__ TileIterator(Matrix<const Input> strip, int lines)
      // Neighbouring threads follow the shorter stride, so that their loads coalesce.
      : along_depth_(strip.col_stride <= strip.row_stride),
        lines_(lines),
        next_(&strip(line(), depth())),
        element_stride_(along_depth_ ? kLineStep * strip.row_stride
                                     : kDepthStep * strip.col_stride),
        slab_stride_(kDepth * strip.col_stride) {}

  // Fetches the next slab, padded with zeros where `depth_left` or the lines run out.
  __device__ __forceinline__ void fetch(int depth_left) {
    fetch(depth_left, [](int) { return 0; });
  }

  // The same, but this thread's element `i` lies `shift(i)` further on.
  template <class Shift>
  __device__ __forceinline__ void fetch(int depth_left, Shift shift) {
    const int spare_lines = lines_ - line(), spare_depth = depth_left - depth();
    int count = along_depth_ ? ceil_div(spare_lines, kLineStep) : ceil_div(spare_depth, kDepthStep);
    if (spare_lines <= 0 || spare_depth <= 0) count = 0;
    const Input* element = next_;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i, element += element_stride_) {
      held_[i] = i < count ? element[shift(i)] : Input(0.f);
    }
    next_ += slab_stride_;
  }

  template <class Slab>
  __device__ __forceinline__ void deposit(Slab&& slab) const {
    using Math = typename std::remove_reference_t<Slab>::value_type;
    if (along_depth_) {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) slab(line() + i * kLineStep, depth()) = Math(held_[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) slab(line(), depth() + i * kDepthStep) = Math(held_[i]);
    }
  }

 protected:
  static constexpr int kPerThread = kLines * kDepth / kThreads;

  __device__ int line_of(int element) const { return line() + along_depth_ * element * kLineStep; }

 private:
  static constexpr int kLineStep = kThreads / kDepth, kDepthStep = kThreads / kLines;

  __device__ int line() const { return along_depth_ ? threadIdx.x / kDepth : threadIdx.x % kLines; }
  __device__ int depth() const {
    return along_depth_ ? threadIdx.x % kDepth : threadIdx.x / kLines;
  }

  bool along_depth_;
  int lines_;
  const Input* next_;
  int64_t element_stride_, slab_stride_;
  Input held_[kPerThread];
};

// Calls `multiply` with the whole block for each step of `depth`, once its slabs are in shared
// memory. `a_slab` and `b_slab` give the memory of side 0 or 1.
template <class Loader, class ASlab, class BSlab, class Multiply>
__device__ __forceinline__ void run_mainloop(Loader& a, Loader& b, int depth, ASlab a_slab,
                                             BSlab b_slab, Multiply multiply) {
  a.fetch(depth);
  b.fetch(depth);
  // Two sides and one barrier a step: a slab is rewritten only after the step that follows it.
  for (int left = depth, side = 0; left > 0; side ^= 1) {
    a.deposit(a_slab(side));
    b.deposit(b_slab(side));
    __syncthreads();
    left -= Loader::kStepDepth;
    a.fetch(left);
    b.fetch(left);
    multiply(a_slab(side), b_slab(side));
  }
}

}  // namespace groupmm::fallback
