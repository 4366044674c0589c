// A ck_tile tensor view whose base address advances along K.
//
// ck_tile moves a tile window by adding to every lane's 32-bit offset, which wraps after 2 GiB.
// This view moves the buffer's 64-bit base instead, so each k-block is a buffer of its own. That
// needs only scalar instructions. The last buffer ends where K does, so loads past K give zeros
// without any padding.
#pragma once

#include "../numbers.cuh"

namespace groupmm::cdna {

template <class View, int kBlockK, bool kIsKMajor>
class SlidingView : public View {
 public:
  SlidingView() = default;

  // `view` covers all of K, and one tile's `extent` along M or N.
  __device__ SlidingView(const View& view, int extent, int k, int leading_dimension)
      : View(view), whole_k_blocks_(k / kBlockK), leading_dimension_(leading_dimension) {
    const auto bytes = [&](int block_k) {
      const int strided_extent = kIsKMajor ? extent : block_k;
      return ((strided_extent - 1) * leading_dimension + (kIsKMajor ? kBlockK : extent)) *
             kElementBytes;
    };
    whole_bytes_ = bytes(kBlockK);
    // A K-major operand has no K residue: its K is a multiple of `kBlockK`.
    residue_bytes_ = kIsKMajor || k % kBlockK == 0 ? 0 : bytes(k % kBlockK);
    set_buffer_size();
  }

  __device__ void slide() {
    this->buf_.p_data_ += kIsKMajor ? kBlockK : uint32_t(kBlockK * leading_dimension_);
    ++k_block_;
    set_buffer_size();
  }

 private:
  static constexpr uint32_t kElementBytes = sizeof(typename View::DataType);

  // The pipeline prefetches a k-block or two past K, and those get an empty buffer.
  __device__ void set_buffer_size() {
    const bool is_whole = k_block_ < whole_k_blocks_;
    const uint32_t bytes = is_whole ? whole_bytes_ : residue_bytes_;
    residue_bytes_ = is_whole ? residue_bytes_ : 0;
    __builtin_assume(bytes % kElementBytes == 0);  // so this division and ck_tile's multiply cancel
    this->buf_.buffer_size_ = bytes / kElementBytes;
  }

  uint32_t k_block_ = 0, whole_k_blocks_, leading_dimension_, whole_bytes_, residue_bytes_;
};

// The pipeline finds this by argument-dependent lookup, and only ever moves by one k-block.
template <class View, int kBlockK, bool kIsKMajor, class Lengths, class Distribution,
          ck_tile::index_t kCoordinates>
__device__ void move_tile_window(
    ck_tile::tuple<ck_tile::tile_window_with_static_distribution<
        SlidingView<View, kBlockK, kIsKMajor>, Lengths, Distribution, kCoordinates>>& windows,
    const ck_tile::array<ck_tile::index_t, 2>&) {
  windows.at(ck_tile::number<0>{}).bottom_tensor_view_.slide();
}

}  // namespace groupmm::cdna
