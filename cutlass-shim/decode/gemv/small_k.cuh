// GEMV tiles of a small K, as in a LoRA expand. A warp has 16 rows by two spans of 32 columns.
#pragma once

#include "operands.cuh"

namespace groupmm::decode::gemv {

template <class Config, bool kKMajor>
class SmallKTiles {
  using Input = typename Config::Input;
  static constexpr int kSpan = 32;
  static_assert(Config::kBlockN == Config::kWarps * 2 * kSpan && Config::kBlockK == 4 * kVector);
  static_assert(Config::kSplits == 1);

 public:
  __device__ __forceinline__ void compute(const Operands<Input>& operands, MTile m_tile,
                                          unsigned across) const {
    const unsigned thread = thread_index();
    const int quad = thread % kWarpSize / 4, quarter = thread % 4;
    const int first_col = across * Config::kBlockN + thread / kWarpSize * 2 * kSpan;
    const int first_row = m_tile.index * Config::kBlockM + quad;
    // Past the last row or column, a lane reads the last one again and stores nothing.
    const auto row_of = [&](int half) {
      return m_tile.start + min(first_row + half * 8, m_tile.rows - 1);
    };
    const auto vector_col = [&](int span) {
      return min(first_col + span * kSpan + quad / 2 * kVector, operands.n - kVector);
    };

    const int k = operands.k_of(m_tile.group, first_col);
    const PitchLinear<const Input> weights = operands.weights(m_tile.group, k, kKMajor);
    float acc[kVector][2][2] = {};
    int first_k = 0;
#pragma unroll 1
    do {
      const int at = first_k + quarter * kVector;
      Vec128<Input> cols[kVector] = {}, rows[2] = {};
      if (at < k) {
        load_cols(weights, at, quad % 2, vector_col, cols);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          small_m::load_global(operands.a.at(row_of(half), at), rows[half].words);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kVector; ++i) {
        multiply<Input>(rows[0], rows[1], cols[i % kVector], i / kVector * 2, acc[i % kVector]);
      }
    } while ((first_k += Config::kBlockK) < k);

    const int own_col = first_col + quarter * kVector;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i / 2, span = i % 2;
      Values<kVector> values;
#pragma unroll
      for (int j = 0; j < kVector; ++j) {
        const float sum = kKMajor ? acc[span * 4 + j / 2][half][j % 2] : acc[j][half][span];
        values[j] = fmaf(effective_alpha(operands.alpha, k), sum, 0);
      }
      const auto result = downcast_vector<Input>(values);
      auto& vector = vector_at<kVector>(operands.d.at(row_of(half), own_col)[span * kSpan]);
      if (first_row + half * 8 < m_tile.rows & own_col + span * kSpan < operands.n) vector = result;
    }
  }

  __device__ void prepare_next() const {}

 private:
  // An MMA gives a lane an even and an odd column. They are neighbours in D if B is K-major, and
  // otherwise one is in each span. Either way a lane ends with one vector of each span.
  template <class VectorCol>
  __device__ __forceinline__ static void load_cols(PitchLinear<const Input> weights, int at,
                                                   int odd, VectorCol vector_col,
                                                   Vec128<Input> (&cols)[kVector]) {
    const auto load = [&](const Input* first, int further, auto& to) {
      small_m::load_global(strided_at(first, weights.ld_bytes, further), to.words);
    };
    if constexpr (kKMajor) {
#pragma unroll
      for (int i = 0; i < kVector; ++i)
        load(weights.at(vector_col(i / 4) + odd, at), i % 4 * 2, cols[i]);
    } else {
      Vec128<Input> vectors[kVector];
#pragma unroll
      for (int i = 0; i < kVector; ++i) load(weights.at(at, vector_col(odd)), i, vectors[i]);
#pragma unroll
      for (int i = 0; i < kVector * 4; ++i) {
        const int col = i / 4, word = i % 4;
        cols[col].words[word] =
            __byte_perm(vectors[2 * word].words[col / 2], vectors[2 * word + 1].words[col / 2],
                        col % 2 ? 0x7632 : 0x5410);
      }
    }
  }
};

}  // namespace groupmm::decode::gemv
