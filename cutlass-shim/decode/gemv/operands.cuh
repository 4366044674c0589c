// A GEMV kernel's operands, in few words and with their leading dimensions already in bytes.
#pragma once

#include "../../sm80/mainloop.cuh"
#include "../address.cuh"
#include "../config.cuh"
#include "../vectors.cuh"
#include "small_m/work.cuh"
#include "small_m_mma.cuh"

namespace groupmm::decode::gemv {

using small_m::MTile;

constexpr int kVector = 8, kElementBytes = 2;

// A row- or column-major matrix, addressed by a strided and a contiguous coordinate.
template <class Input>
struct PitchLinear {
  Input* data;
  uint32_t ld_bytes;

  __host__ __device__ static PitchLinear of(const gmm_matrix& matrix, bool are_cols = false) {
    return {static_cast<Input*>(matrix.data),
            uint32_t(are_cols ? matrix.col_stride : matrix.row_stride) * kElementBytes};
  }

  __device__ Input* at(unsigned strided, unsigned contiguous) const {
    return strided_at(data + contiguous, ld_bytes, strided);
  }
};

template <class Input>
struct Operands {
  PitchLinear<const Input> a, b;
  PitchLinear<Input> d;
  const gmm_matrix* b_list;  // in the workspace
  int64_t b_group_stride;
  int groups, n, k;
  float alpha;

  // Nothing may be read for the tail, nor past the last column.
  __device__ int k_of(int group, int col) const { return group < groups && col < n ? k : 0; }

  __device__ PitchLinear<const Input> weights(int group, int group_k, bool are_cols) const {
    if (b_list && group_k > 0) return PitchLinear<const Input>::of(b_list[group], are_cols);
    return {b.data + group * b_group_stride, b.ld_bytes};
  }
};

// K may be permuted if A and B agree, so each lane loads 16 contiguous bytes: of two rows that are
// 8 apart, and of one column. This multiplies the four elements from `word` on.
template <class Input>
__device__ __forceinline__ void multiply(const Vec128<Input>& upper, const Vec128<Input>& lower,
                                         const Vec128<Input>& col, int word, float (&d)[2][2]) {
  sm80::Mma<Input>::fma(d[0][0], d[0][1], d[1][0], d[1][1], upper.words[word], lower.words[word],
                        upper.words[word + 1], lower.words[word + 1], col.words[word],
                        col.words[word + 1], d[0][0], d[0][1], d[1][0], d[1][1]);
}

}  // namespace groupmm::decode::gemv
