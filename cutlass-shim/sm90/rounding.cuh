// From a consumer's sums to 16-bit boxes in shared memory.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "mma.cuh"

namespace groupmm::sm90 {

// Alpha, and the bias of this thread's two columns.
template <class Input>
class Affine {
 public:
  __device__ Affine(const Params& params, int consumer) : params_(params), consumer_(consumer) {}

  // Called before the MMA loop, which then hides these reads.
  __device__ __forceinline__ void read(Tile tile) {
    if (!is_needed()) return;
    const int first = box_col(params_, tile, consumer_);
    // Ups lie outside their tile.
    tile.n = params_.gates ? params_.tiles.groups.shape.n : tile.col + tile.n;
    tile.col = 0;
    scale_ = params_.output.scale(tile);
    for (int c = 0; c < 2; ++c) bias_bits_[c] = params_.output.bias_bits(tile, first + my_col(c));
  }

  // `to` may be `sums`.
  template <int kCount>
  __device__ __forceinline__ void apply(const float (&sums)[kCount], float* to) const {
    const float bias[] = {params_.output.bias_value<Input>(bias_bits_[0]),
                          params_.output.bias_value<Input>(bias_bits_[1])};
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i] = fmaf(scale_, sums[i], bias[i / 2 % 2]);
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
  __device__ __forceinline__ void round(const float* sums, int first) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float pair[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        pair[r] = sums[first / 2 + 2 * i + r];
        if (kAddsOld) pair[r] += upcast(from_bits<Input>(pairs[i] >> 16 * r));
      }
      pairs[i] = downcast_pair<Input>(pair[0], pair[1]);
    }
  }

  __device__ void read(int first, Box& buffer) {
    cute::SM75_U16x8_LDSM_T::copy(place(first, buffer), pairs[0], pairs[1], pairs[2], pairs[3]);
  }

  __device__ void write(int first, Box& buffer) const {
    cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3], place(first, buffer));
  }

 private:
  // Matrix loads and stores at this place transpose, which turns the tile the right way round.
  __device__ static cute::uint128_t& place(int first, Box& buffer) {
    return buffer.at<cute::uint128_t>(first + lane() / 16 * 8 + lane() % 8,
                                      32 * warp_in_group() + lane() / 8 % 2 * 16);
  }
};

template <class Input>
struct HalfTile {
  SixteenRows<Input> parts[kHalfRows / 16];

  // As many rows from `first` on as there are.
  template <int kCount>
  __device__ __forceinline__ void round(const float (&sums)[kCount], int first) {
#pragma unroll
    for (int row = 0; row < kHalfRows; row += 16) {
      if (first + row < 2 * kCount) parts[row / 16].template round<false>(sums, first + row);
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
