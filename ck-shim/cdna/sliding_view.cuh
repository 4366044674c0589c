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
      : View(view), whole_steps_(depth / kStepDepth), line_stride_(line_stride) {
    const auto bytes = [&](int step_depth) {
      const int lines = kAlongDepth ? extent : step_depth;
      return ((lines - 1) * line_stride + (kAlongDepth ? kStepDepth : extent)) * kElementBytes;
    };
    whole_step_bytes_ = bytes(kStepDepth);
    // Along the depth, a step is whole or absent.
    last_step_bytes_ = kAlongDepth || depth % kStepDepth == 0 ? 0 : bytes(depth % kStepDepth);
    fit();
  }

  __device__ void slide() {
    this->buf_.p_data_ += kAlongDepth ? kStepDepth : uint32_t(kStepDepth * line_stride_);
    ++step_;
    fit();
  }

 private:
  static constexpr uint32_t kElementBytes = sizeof(typename View::DataType);

  // The pipeline loads a step or two past the depth, and those get an empty buffer.
  __device__ void fit() {
    const bool is_whole = step_ < whole_steps_;
    const uint32_t bytes = is_whole ? whole_step_bytes_ : last_step_bytes_;
    last_step_bytes_ = is_whole ? last_step_bytes_ : 0;
    __builtin_assume(bytes % kElementBytes == 0);  // so that this division undoes ck_tile's product
    this->buf_.buffer_size_ = bytes / kElementBytes;
  }

  uint32_t step_ = 0, whole_steps_, line_stride_, whole_step_bytes_, last_step_bytes_;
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
