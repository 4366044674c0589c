// What an FP8 GEMM has beside its operands' data: their scales, and an output of any type.
//
// Its result is alpha * column scale * the sum over scale blocks along K of (the block's scale *
// the block's accumulator).
#pragma once

#include <cstring>

#include "operand.cuh"
#include "registry.cuh"

namespace groupmm {

// The pairs of formats that the FP8 kernels know. All have f32 scales and no zero points.
enum class Scaling { kTensor, kRow, kBlock };

inline gmm_format_pair scaled_format(gmm_dtype element, Scaling scaling) {
  const auto with = [&](uint32_t block_rows, uint32_t block_cols) {
    return gmm_format{element, true, GMM_F32, block_rows, block_cols};
  };
  switch (scaling) {
    case Scaling::kTensor:
      return {with(GMM_WHOLE, GMM_WHOLE), with(GMM_WHOLE, GMM_WHOLE)};
    case Scaling::kRow:
      return {with(1, GMM_WHOLE), with(GMM_WHOLE, 1)};
    case Scaling::kBlock:
      return {with(1, GMM_BLOCK), with(GMM_BLOCK, GMM_BLOCK)};
  }
  throw std::logic_error("an unknown scaling");
}

// For `Kernel::inputs`.
inline std::vector<gmm_format_pair> scaled_formats(gmm_dtype element,
                                                   std::initializer_list<Scaling> scalings) {
  std::vector<gmm_format_pair> pairs;
  for (const Scaling scaling : scalings) pairs.push_back(scaled_format(element, scaling));
  return pairs;
}

// The scaling that has this format for `a`, and for `b` if that is
inline Scaling scaling_of(const gmm_format& a, const gmm_format* b = nullptr) {
  expect_dtype(a.element, kDtypeSet<e4m3, e4m3_fnuz>, "scaled elements");
  for (const Scaling scaling : {Scaling::kTensor, Scaling::kRow, Scaling::kBlock}) {
    const gmm_format_pair pair = scaled_format(a.element, scaling);
    const auto is = [](const gmm_format& x, const gmm_format& y) {
      return std::memcmp(&x, &y, sizeof x) == 0;
    };
    if (is(a, pair.a) && (!b || is(*b, pair.b))) return scaling;
  }
  throw std::invalid_argument("the FP8 kernels do not know this format of scales");
}

inline Scaling scaling_of(const gmm_gemm& gemm) {
  return scaling_of(gemm.a.format, &gemm.b.format);
}

struct Scales {
  Scaling scaling;
  gmm_matrix a, b;
  int64_t b_group_stride;
  bool output_is_f16, bias_is_f16;  // if 16 bits wide, they are otherwise bf16

  static Scales of(const gmm_gemm& gemm) {
    return {scaling_of(gemm),
            gemm.a.scales.first,
            gemm.b.scales.first,
            gemm.b.scales.group_stride,
            gemm.d.format.element == GMM_F16,
            gemm.epilogue.bias.format.element == GMM_F16};
  }

  // A matrix of the tile's rows by scale blocks along K.
  __device__ Matrix<const float> of_a(const Tile& tile) const {
    return as_matrix(a, 0).from(tile.start + tile.row, 0);
  }

  // A matrix of scale blocks along K by the group's columns, or by its blocks of columns.
  __device__ Matrix<const float> of_b(const Tile& tile) const { return as_matrix(b, tile.group); }

  // The part of the scale of `b` that all columns in a block share. `col` counts from the tile's.
  __device__ float of_b_block(const Tile& tile, int block, int col) const {
    if (scaling != Scaling::kBlock) return 1;
    return of_b(tile)(block, (tile.col + col) / GMM_BLOCK);
  }

  // The next three serve 16- and 32-bit inputs too, which have no scales.

  // Alpha times the rest of the scale of `b`. `col` may lie past the tile's last, and a tile with K
  // = 0 has no scales to read.
  template <class Input>
  __device__ float column_scale(const Output& output, const Tile& tile, int col) const {
    if (!kIsFp8<Input> || scaling == Scaling::kBlock || tile.k == 0 || col >= tile.n) {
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
    return {static_cast<const float*>(scales.data) + group * b_group_stride, scales.row_stride,
            scales.col_stride};
  }
};

}  // namespace groupmm
