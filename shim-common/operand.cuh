// Operands as plain strided memory, and the epilogue arithmetic that turns an accumulator into an
// output element.
#pragma once

#include <type_traits>

#include "groupmm_shim.h"
#include "numbers.cuh"
#include "tile.cuh"

namespace groupmm {

template <class T>
struct Matrix {
  T* data;
  int64_t row_stride, col_stride;

  __device__ T& operator()(int row, int col) const {
    return data[row * row_stride + col * col_stride];
  }
  __device__ Matrix from(int row, int col) const {
    return {&(*this)(row, col), row_stride, col_stride};
  }
  __device__ Matrix transposed() const { return {data, col_stride, row_stride}; }
};

struct Operand {
  gmm_matrix first;
  int64_t group_stride;
  int64_t start_stride;    // along the ragged dimension, if the operand has it
  const gmm_matrix* list;  // in the workspace

  // The matrix of the tile's group.
  template <class T>
  __device__ Matrix<T> of(const Tile& tile) const {
    const gmm_matrix matrix = list ? list[tile.group] : first;
    return {static_cast<T*>(matrix.data) + tile.group * group_stride + tile.start * start_stride,
            matrix.row_stride, matrix.col_stride};
  }
};

// With K = 0 the result stays +0, whatever alpha is.
__device__ inline float effective_alpha(float alpha, int k) { return k > 0 ? alpha : 0.f; }

struct Output {
  Operand d, bias;
  float alpha;
  int biased_groups;  // 0 without a bias; never includes the tail
  bool is_f32, bias_is_f32, accumulate;

  __device__ bool has_alpha_or_bias() const { return alpha != 1 || biased_groups > 0; }

  __device__ float scale(const Tile& tile) const { return effective_alpha(alpha, tile.k); }

  // `col` counts from the tile's first column, and may lie past its last. Converting the bits
  // would wait for them, so `bias_value` does that later.
  __device__ uint32_t bias_bits(const Tile& tile, int col) const {
    if (tile.group >= biased_groups || col >= tile.n) return 0;
    return bias_is_f32 ? bias.of<const uint32_t>(tile)(0, tile.col + col)
                       : bias.of<const uint16_t>(tile)(0, tile.col + col);
  }

  template <class Input>
  __device__ float bias_value(uint32_t bits) const {
    if constexpr (sizeof(Input) == 2) {
      if (!bias_is_f32) return upcast(from_bits<Input>(bits));
    }
    return __uint_as_float(bits);
  }

  template <class Input>
  __device__ float bias_at(const Tile& tile, int col) const {
    return bias_value<Input>(bias_bits(tile, col));
  }

  // Calls `write` with the tile's corner of `d`, in the output's type.
  template <class Input, class Write>
  __device__ __forceinline__ void visit(const Tile& tile, Write write) const {
    if (std::is_same_v<Input, float> || is_f32) {
      write(d.of<float>(tile).from(tile.row, tile.col));
    } else {
      write(d.of<Input>(tile).from(tile.row, tile.col));
    }
  }

  // The one rounding.
  template <class T>
  __device__ __forceinline__ void put(T& element, float value) const {
    element = downcast<T>(accumulate ? value + upcast(element) : value);
  }
};

}  // namespace groupmm
