// Tiles of a shallow depth, as in an expand. A warp has 16 rows by two spans of 32 columns.
#pragma once

#include "product.cuh"

namespace groupmm::serving::direct {

template <class Config, bool kAlongDepth>
class WideTiles {
  using Input = typename Config::Input;
  static constexpr int kSpan = 32;
  static_assert(Config::kBlockN == Config::kWarps * 2 * kSpan && Config::kBlockK == 4 * kChunk);
  static_assert(Config::kSplits == 1);

 public:
  __device__ __forceinline__ void compute(const Product<Input>& product, MTile strip,
                                          unsigned across) const {
    const unsigned thread = thread_index();
    const int line = thread % kWarpSize / 4, quarter = thread % 4;
    const int first_col = across * Config::kBlockN + thread / kWarpSize * 2 * kSpan;
    const int first_row = strip.index * Config::kBlockM + line;
    // Past the strip a lane reads its last row, and past the columns their last. It stores neither.
    const auto row_of = [&](int half) {
      return strip.start + min(first_row + half * 8, strip.rows - 1);
    };
    const auto run_col = [&](int span) {
      return min(first_col + span * kSpan + line / 2 * kChunk, product.n - kChunk);
    };

    const int depth = product.depth_of(strip.group, first_col);
    const Lines<const Input> weights = product.weights(strip.group, depth, kAlongDepth);
    float sums[kChunk][2][2] = {};
    int step = 0;
#pragma unroll 1
    do {
      const int at = step + quarter * kChunk;
      Vec128<Input> cols[kChunk] = {}, rows[2] = {};
      if (at < depth) {
        load_cols(weights, at, line % 2, run_col, cols);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          small_m::load_global(product.a.at(row_of(half), at), rows[half].words);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kChunk; ++i) {
        multiply<Input>(rows[0], rows[1], cols[i % kChunk], i / kChunk * 2, sums[i % kChunk]);
      }
    } while ((step += Config::kBlockK) < depth);

    const int own_col = first_col + quarter * kChunk;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i / 2, span = i % 2;
      Values<kChunk> values;
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        const float sum = kAlongDepth ? sums[span * 4 + j / 2][half][j % 2] : sums[j][half][span];
        values[j] = fmaf(effective_alpha(product.alpha, depth), sum, 0);
      }
      const auto result = rounded<Input>(values);
      auto& run = run_at<kChunk>(product.d.at(row_of(half), own_col)[span * kSpan]);
      if (first_row + half * 8 < strip.rows & own_col + span * kSpan < product.n) run = result;
    }
  }

  __device__ void make_ready_again() const {}

 private:
  // An MMA gives a lane the sums of an even and an odd line. Those are neighbouring columns if the
  // weights allow, and otherwise of the two spans. Either way a lane gets a run of each span.
  template <class RunCol>
  __device__ __forceinline__ static void load_cols(Lines<const Input> weights, int at, int odd,
                                                   RunCol run_col, Vec128<Input> (&cols)[kChunk]) {
    const auto load = [&](const Input* first, int further, auto& to) {
      small_m::load_global(line_at(first, weights.stride_bytes, further), to.words);
    };
    if constexpr (kAlongDepth) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i)
        load(weights.at(run_col(i / 4) + odd, at), i % 4 * 2, cols[i]);
    } else {
      Vec128<Input> runs[kChunk];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) load(weights.at(at, run_col(odd)), i, runs[i]);
#pragma unroll
      for (int i = 0; i < kChunk * 4; ++i) {
        const int col = i / 4, word = i % 4;
        cols[col].words[word] =
            __byte_perm(runs[2 * word].words[col / 2], runs[2 * word + 1].words[col / 2],
                        col % 2 ? 0x7632 : 0x5410);
      }
    }
  }
};

}  // namespace groupmm::serving::direct
