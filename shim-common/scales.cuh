// What an FP8 product has beside its factors: their scales, and an output of any type.
//
// Its value is alpha * column scale * the sum over blocks of depth of (block scale * block's sum).
#pragma once

#include "fp8.cuh"
#include "groupmm_shim_experts.h"
#include "operand.cuh"

namespace groupmm {

struct Scales {
  gmm_scales given;
  bool output_is_f16, bias_is_f16;  // if 16 bits wide, they are otherwise bf16

  static Scales of(const gmm_launch& launch) {
    return {*launch.scales, launch.output == GMM_F16, launch.bias_dtype == GMM_F16};
  }

  // The tile's rows x blocks of depth.
  __device__ Matrix<const float> of_a(const Tile& tile) const {
    return as_matrix(given.a, 0).from(tile.start + tile.row, 0);
  }

  // The group's blocks of depth x columns, or x blocks of columns.
  __device__ Matrix<const float> of_b(const Tile& tile) const {
    return as_matrix(given.b, tile.group);
  }

  // The part of the scale of `b` that all columns in a block share. `col` counts from the tile's.
  __device__ float of_b_block(const Tile& tile, int block, int col) const {
    if (given.scaling != GMM_PER_BLOCK) return 1;
    return of_b(tile)(block, (tile.col + col) / GMM_BLOCK);
  }

  // The next three serve 16- and 32-bit inputs too, which have no scales.

  // Alpha times the rest of the scale of `b`. `col` may lie past the tile's last, and an empty sum
  // has no scales to read.
  template <class Input>
  __device__ float column_scale(const Output& output, const Tile& tile, int col) const {
    if (!kIsFp8<Input> || given.scaling == GMM_PER_BLOCK || tile.k == 0 || col >= tile.n) {
      return output.scale(tile);
    }
    return output.alpha * of_b(tile)(0, tile.col + col);
  }

  template <class Input>
  __device__ float bias_at(const Output& output, const Tile& tile, int col) const {
    if constexpr (kIsFp8<Input>) {
      const uint32_t bits = output.bias_bits(tile, col);
      return bias_is_f16 ? output.bias_value<f16>(bits) : output.bias_value<bf16>(bits);
    } else {
      return output.bias_at<Input>(tile, col);
    }
  }

  // As `Output::visit`.
  template <class Input, class Write>
  __device__ __forceinline__ void visit(const Output& output, const Tile& tile, Write write) const {
    if constexpr (!kIsFp8<Input>) {
      output.visit<Input>(tile, write);
    } else if (output_is_f16) {
      write(output.d.of<f16>(tile).from(tile.row, tile.col));
    } else {
      output.visit<bf16>(tile, write);
    }
  }

 private:
  __device__ Matrix<const float> as_matrix(const gmm_matrix& scales, int group) const {
    return {static_cast<const float*>(scales.data) + group * given.b_group_stride,
            scales.row_stride, scales.col_stride};
  }
};

}  // namespace groupmm
