// A ck_tile tensor view that follows its window along the depth.
//
// ck_tile moves a window by adding to every lane's 32-bit offset, which wraps after 2 GiB. This
// view moves the buffer's 64-bit base instead, so each step is a piece of its own. That needs only
// scalar instructions, and a buffer that ends with the depth gives zeros past it without any
// padding.
#pragma once

#include "../numbers.cuh"

namespace groupmm::cdna {

template <class View, int kStepDepth, bool kAlongDepth>
class SlidingView : public View {
 public:
  SlidingView() = default;

  // `view` has one tile's `extent` rows or columns, and the whole of its `depth`.
  __device__ SlidingView(const View& view, int extent, int depth, int line_stride)
      : View(view), depth_left_(depth), extent_(extent), line_stride_(line_stride) {
    fit();
  }

  __device__ void slide() {
    this->buf_.p_data_ += kAlongDepth ? kStepDepth : uint32_t(kStepDepth * line_stride_);
    depth_left_ -= kStepDepth;
    fit();
  }

 private:
  // Along the depth, a step is whole or absent.
  __device__ void fit() {
    const int lines = kAlongDepth ? extent_ : min(depth_left_, kStepDepth);
    const int elements = (lines - 1) * line_stride_ + (kAlongDepth ? kStepDepth : extent_);
    this->buf_.buffer_size_ = depth_left_ > 0 ? elements : 0;
  }

  int depth_left_, extent_, line_stride_;
};

// The pipeline finds this by argument-dependent lookup, and only ever moves by one step.
template <class View, int kStepDepth, bool kAlongDepth, class Lengths, class Distribution,
          ck_tile::index_t kCoordinates>
__device__ void move_tile_window(
    ck_tile::tuple<ck_tile::tile_window_with_static_distribution<
        SlidingView<View, kStepDepth, kAlongDepth>, Lengths, Distribution, kCoordinates>>& windows,
    const ck_tile::array<ck_tile::index_t, 2>&) {
  windows.at(ck_tile::number<0>{}).bottom_tensor_view_.slide();
}

}  // namespace groupmm::cdna
