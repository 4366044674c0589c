// What an FP8 GEMM has beside its operands' data: their scales, and an output of any type.
//
// Its result is alpha * column scale * the sum over scale blocks along K of (the block's scale *
// the block's accumulator).
#pragma once

#include <climits>

#include "operand.cuh"
#include "registry.cuh"

namespace groupmm {

constexpr uint32_t kScaleTypes = kDtypeSet<f32, bf16, f16> | 1u << GMM_E8M0;

// `dtype` is one of those.
__device__ __forceinline__ float scale_value(gmm_dtype dtype, uint32_t bits) {
  if (dtype == GMM_F32) return __uint_as_float(bits);
  if (dtype == GMM_BF16) return __uint_as_float(bits << 16);
  if (dtype == GMM_F16) return upcast(from_bits<f16>(bits));
  // E8M0 is an f32's exponent, but its ends are 2^-127 and NaN.
  return __uint_as_float(bits << 23 | (bits == 0 || bits == 255) << 22);
}

__host__ __device__ constexpr int scale_bytes(gmm_dtype dtype) {
  return dtype == GMM_F32 ? 4 : dtype == GMM_E8M0 ? 1 : 2;
}

// A kernel that loads scales ahead loads the aligned word around each, whatever its type. Loads of
// several sizes into one register would wait for each other. The word cannot cross into another
// page.
__device__ inline const float* word_of(const char* scale) {
  return reinterpret_cast<const float*>(uintptr_t(scale) & ~uintptr_t(3));
}

// Only the lowest bits of the scale's `address` count.
__device__ __forceinline__ float scale_in_word(gmm_dtype dtype, float word, unsigned address) {
  if (dtype == GMM_F32) return word;
  const uint32_t bits = __float_as_uint(word) >> address % 4 * 8;
  return scale_value(dtype, bits & (dtype == GMM_E8M0 ? 0xff : 0xffff));
}

__device__ __forceinline__ float read_scale(gmm_dtype dtype, const void* scales, int64_t index) {
  return scale_value(dtype, dtype == GMM_F32    ? static_cast<const uint32_t*>(scales)[index]
                            : dtype == GMM_E8M0 ? static_cast<const uint8_t*>(scales)[index]
                                                : static_cast<const uint16_t*>(scales)[index]);
}

// The pairs of formats that the FP8 kernels list. All have f32 scales and no zero points.
enum class Scaling { kTensor, kRow, kBlock };

// Square blocks of `b`, and blocks of one row of `a`.
inline gmm_format_pair block_format(gmm_dtype element, uint32_t side) {
  return {{element, true, GMM_F32, 1, side}, {element, true, GMM_F32, side, side}};
}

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
      return block_format(element, GMM_BLOCK);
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

// Those of the fallback kernels, which take every format of scales.
inline std::vector<gmm_format_pair> all_scaled_formats(gmm_dtype element) {
  auto pairs = scaled_formats(element, {Scaling::kTensor, Scaling::kRow, Scaling::kBlock});
  for (const uint32_t side : {64, 32}) pairs.push_back(block_format(element, side));
  return pairs;
}

// The features that `Scales::column_scale` provides.
constexpr uint32_t kAnyColumnScales = GMM_TAKES_NARROW_SCALES | GMM_TAKES_WIDE_COLUMN_SCALES;

// The scaling that has this format for `a`.
inline Scaling scaling_of(const gmm_format& a) {
  expect_dtype(a.element, kDtypeSet<e4m3, e4m3_fnuz>, "scaled elements");
  const uint32_t cols = a.block_cols;
  if (a.has_scales && a.scale == GMM_F32 && !a.has_zero_points && !a.split_col) {
    if (a.block_rows == GMM_WHOLE && cols == GMM_WHOLE) return Scaling::kTensor;
    if (a.block_rows == 1 && cols == GMM_WHOLE) return Scaling::kRow;
    if (a.block_rows == 1 && cols % 32 == 0 && GMM_BLOCK % cols == 0) return Scaling::kBlock;
  }
  throw std::invalid_argument("the FP8 kernels do not know this format of scales");
}

struct Scales {
  Scaling scaling;
  gmm_matrix a, b;
  int64_t b_group_stride, b_row_bytes;
  gmm_dtype b_dtype;
  int block_k;  // how much of K is summed before it is scaled: a power of two
  // The width of the blocks of `b`, where they begin anew, and how many lie before that.
  unsigned block_cols, split_col, split_block;
  bool output_is_f16, bias_is_f16;  // if 16 bits wide, they are otherwise bf16

  static Scales of(const gmm_gemm& gemm) {
    const gmm_format& b = gemm.b.format;
    expect_dtype(b.scale, kScaleTypes, "scales");
    if (b.block_rows != gemm.a.format.block_cols || b.has_zero_points) {
      throw std::invalid_argument("the FP8 kernels do not know this pair of formats");
    }
    const unsigned block_cols = b.block_cols == GMM_WHOLE ? INT_MAX : b.block_cols;
    return {scaling_of(gemm.a.format),
            gemm.a.scales.first,
            gemm.b.scales.first,
            gemm.b.scales.group_stride,
            gemm.b.scales.first.row_stride * scale_bytes(b.scale),
            b.scale,
            b.block_rows == GMM_WHOLE ? GMM_BLOCK : int(b.block_rows),
            block_cols,
            b.split_col,
            ceil_div(b.split_col, block_cols),
            gemm.d.format.element == GMM_F16,
            gemm.epilogue.bias.format.element == GMM_F16};
  }

  // A matrix of the tile's rows by scale blocks along K.
  __device__ Matrix<const float> of_a(const Tile& tile) const {
    const Matrix<const float> all{static_cast<const float*>(a.data), a.row_stride, a.col_stride};
    return all.from(tile.start + tile.row, 0);
  }

  // Where a scale of `b` is, by its blocks along K and along N.
  __device__ int64_t b_index(int group, int k_block, unsigned n_block) const {
    return group * b_group_stride + k_block * b.row_stride + n_block * b.col_stride;
  }

  __device__ const char* b_address(int group, int k_block, unsigned n_block) const {
    return static_cast<const char*>(b.data) +
           b_index(group, k_block, n_block) * scale_bytes(b_dtype);
  }

  // The block along N that has this column of a group.
  __device__ unsigned n_block_of(unsigned col) const {
    if (block_cols == 1) return col;
    const bool is_after = col >= split_col;
    return (col - (is_after ? split_col : 0)) / block_cols + (is_after ? split_block : 0);
  }

  __device__ float of_b(int group, int k_block, int col) const {
    return read_scale(b_dtype, b.data, b_index(group, k_block, n_block_of(col)));
  }

  // The part of the scale of `b` that changes along K. `col` counts from the tile's, and may lie
  // past its last.
  __device__ float of_b_block(const Tile& tile, int k_block, int col) const {
    if (scaling != Scaling::kBlock) return 1;
    return of_b(tile.group, k_block, tile.col + min(col, tile.n - 1));
  }

  // The next three serve 16- and 32-bit inputs too, which have no scales.

  // Alpha times the rest of the scale of `b`. `col` may lie past the tile's last, and a tile with K
  // = 0 has no scales to read.
  template <class Input>
  __device__ float column_scale(const Output& output, const Tile& tile, int col) const {
    if (!kIsFp8<Input> || scaling == Scaling::kBlock || tile.k == 0 || col >= tile.n) {
      return output.scale(tile);
    }
    return output.alpha * of_b(tile.group, 0, tile.col + col);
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
};

}  // namespace groupmm
