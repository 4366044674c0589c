// Scales a consumer's accumulators, downcasts them to 16 bits, and writes them to shared memory.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "mainloop.cuh"

namespace groupmm::sm90 {

// Alpha, and the bias of this thread's two columns.
template <class Input>
class AlphaBias {
 public:
  __device__ AlphaBias(const Params& params, int consumer) : params_(params), consumer_(consumer) {}

  // Called before the mainloop, which then hides the latency of these loads.
  __device__ __forceinline__ void read(Tile tile) {
    if (!is_needed()) return;
    const int first = box_col(params_, tile, cta_col(), consumer_);
    // With gates, the up columns lie outside the tile's own range of N.
    tile.n = params_.gate_cols ? params_.tiles.groups.shape.n : tile.col + tile.n;
    tile.col = 0;
    scale_ = params_.output.scale(tile);
    for (int c = 0; c < 2; ++c)
      bias_bits_[c] = params_.output.bias_bits(tile, first + thread_col(c));
  }

  // `to` may be `acc`.
  template <int kCount>
  __device__ __forceinline__ void apply(const float (&acc)[kCount], float* to) const {
    const float bias[] = {params_.output.bias_value<Input>(bias_bits_[0]),
                          params_.output.bias_value<Input>(bias_bits_[1])};
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i] = fmaf(scale_, acc[i], bias[i / 2 % 2]);
  }

  __device__ bool is_needed() const { return params_.output.has_alpha_or_bias(); }

 private:
  const Params& params_;
  const int consumer_;
  uint32_t bias_bits_[2]{};
  float scale_ = 1;
};

// This thread's part of sixteen rows.
template <class Input>
struct SixteenRows {
  uint32_t pairs[4];

  template <bool kAddsOld>
  __device__ __forceinline__ void downcast_from(const float* acc, int first) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float pair[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        pair[r] = acc[first / 2 + 2 * i + r];
        if (kAddsOld) pair[r] += upcast(from_bits<Input>(pairs[i] >> 16 * r));
      }
      pairs[i] = downcast_pair<Input>(pair[0], pair[1]);
    }
  }

  __device__ void read(int first, Box& buffer) {
    cute::SM75_U16x8_LDSM_T::copy(address(first, buffer), pairs[0], pairs[1], pairs[2], pairs[3]);
  }

  __device__ void write(int first, Box& buffer) const {
    cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3], address(first, buffer));
  }

 private:
  // ldmatrix and stmatrix transpose at this address, which undoes the swap of A and B.
  __device__ static cute::uint128_t& address(int first, Box& buffer) {
    return buffer.at<cute::uint128_t>(first + lane() / 16 * 8 + lane() % 8,
                                      32 * warp_in_group() + lane() / 8 % 2 * 16);
  }
};

template <class Input>
struct HalfTile {
  SixteenRows<Input> parts[kHalfRows / 16];

  // Downcasts the accumulators' rows from `first` on, as far as `end`.
  __device__ __forceinline__ void downcast_from(const float* acc, int first, int end) {
#pragma unroll
    for (int row = 0; row < kHalfRows; row += 16) {
      if (first + row < end) parts[row / 16].template downcast_from<false>(acc, first + row);
    }
  }

  __device__ __forceinline__ void write(Box (&buffers)[2], int rows) const {
#pragma unroll
    for (int row = 0; row < kHalfRows; row += 16) {
      if (row < rows) parts[row / 16].write(row % kBoxSize, buffers[row / kBoxSize]);
    }
  }
};

}  // namespace groupmm::sm90
