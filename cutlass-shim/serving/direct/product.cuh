// The product as a direct kernel is given it: in few words, with strides ready to use.
#pragma once

#include "../../sm80/pipeline.cuh"
#include "../family.cuh"
#include "../lines.cuh"
#include "../runs.cuh"
#include "small_m/work.cuh"
#include "small_m_mma.cuh"

namespace groupmm::serving::direct {

using small_m::MTile;

constexpr int kChunk = 8, kElementBytes = 2;

// A matrix by its rows or its columns, whichever are contiguous.
template <class Input>
struct Lines {
  Input* data;
  uint32_t stride_bytes;

  __host__ __device__ static Lines of(const gmm_matrix& matrix, bool are_cols = false) {
    return {static_cast<Input*>(matrix.data),
            uint32_t(are_cols ? matrix.col_stride : matrix.row_stride) * kElementBytes};
  }

  __device__ Input* at(unsigned line, unsigned element) const {
    return line_at(data + element, stride_bytes, line);
  }
};

template <class Input>
struct Product {
  Lines<const Input> a, b;
  Lines<Input> d;
  const gmm_matrix* b_list;  // in the workspace
  int64_t b_group_stride;
  int groups, n, k;
  float alpha;

  // Nothing may be read for the tail, nor past the last column.
  __device__ int depth_of(int group, int col) const { return group < groups && col < n ? k : 0; }

  __device__ Lines<const Input> weights(int group, int depth, bool are_cols) const {
    if (b_list && depth > 0) return Lines<const Input>::of(b_list[group], are_cols);
    return {b.data + group * b_group_stride, b.stride_bytes};
  }
};

// A sum does not care how its depth is ordered, so a lane may take a chunk of it: of
// two rows that are 8 apart, and of one column. This multiplies the four elements from `word` on.
template <class Input>
__device__ __forceinline__ void multiply(const Vec128<Input>& upper, const Vec128<Input>& lower,
                                         const Vec128<Input>& col, int word, float (&d)[2][2]) {
  sm80::Mma<Input>::fma(d[0][0], d[0][1], d[1][0], d[1][1], upper.words[word], lower.words[word],
                        upper.words[word + 1], lower.words[word + 1], col.words[word],
                        col.words[word + 1], d[0][0], d[0][1], d[1][0], d[1][1]);
}

}  // namespace groupmm::serving::direct
