// The epilogue that turns a tile into activations, or into their inputs' gradient.
//
// The accumulators get their bias and are rounded to the tokens' type, which halves their
// registers. They then go through LDS, so that each thread has vectors of a row. All rows in global
// memory are aligned to 16 bytes, and are whole vectors long.
#pragma once

#include "experts/activation.cuh"
#include "experts/quantize.cuh"
#include "params.cuh"

namespace groupmm::pipelined {

// `T` is the tokens' type. If `Input` is FP8, the activations are quantised to it.
template <class Input, class T>
class ActivationEpilogue {
  using Four = Vector<uint32_t, 2>;
  using Staged = StagedRows<Four>;
  using Eight = experts::Vector<T>;
  using Hidden = experts::Hidden<T>;
  using HiddenPlace = experts::HiddenPlace;
  static constexpr int kVectorCols = experts::kVectorCols, kVectors = kTileN / kVectorCols;

 public:
  template <int kRepeats>
  __device__ __forceinline__ static void store(SharedBytes* lds, const Tile& tile,
                                               const mfma::Sums (&sums)[kRepeats][kRepeatsN]) {
    Four rounded[kRepeats][kRepeatsN];
    round(tile, sums, rounded);
    const Staged staged{lds};
#pragma nounroll
    for (int top = 0; top < tile.m; top += Staged::kRows) {
      if (top > 0) __syncthreads();
      staged.write(rounded, top);
      __syncthreads();
      const ActivationEpilogue part{params(), staged, tile.start + tile.row + top,
                                    min(tile.m - top, Staged::kRows), tile.col};
      // A gradient that lacks its routing weight may not fit f16, so only bf16 is used backward.
      const bool is_backward = std::is_same_v<Input, bf16> && part.params_.activation.is_backward;
      is_backward ? part.differentiate() : part.activate();
    }
  }

 private:
  __device__ ActivationEpilogue(const Params& params, Staged staged, int row, int rows, int col)
      : params_(params), staged_(staged), row_(row), rows_(rows), col_(col) {}

  template <int kRepeats>
  __device__ __forceinline__ static void round(const Tile& tile,
                                               const mfma::Sums (&sums)[kRepeats][kRepeatsN],
                                               Four (&rounded)[kRepeats][kRepeatsN]) {
    // Each lane loads the bias of one of its wave's columns.
    const Thread thread;
    const Params& given = params();
    const int col = given.columns(tile)(thread.first_col + thread.lane);
    Tile one_column = tile;
    one_column.col = col, one_column.n = col != kNoLine;
    const float own = given.scales.bias_at<Input>(given.output, one_column, 0);
#pragma unroll
    for (int j = 0; j < kRepeatsN; ++j) {
      mfma::Sums bias;
#pragma unroll
      for (int i = 0; i < 4; ++i) bias[i] = of_lane(thread.col(j) % kWarpSize + i, own);
#pragma unroll
      for (int i = 0; i < kRepeats; ++i) {
        const mfma::Sums values = sums[i][j] + bias;
        rounded[i][j] = {downcast_pair<T>(values[0], values[1]),
                         downcast_pair<T>(values[2], values[3])};
        // Or the compiler would round later, and keep the accumulators until then.
        asm volatile("" : "+v"(rounded[i][j]));
      }
    }
  }

  __device__ Eight staged(int row, int col) const {
    return __builtin_bit_cast(Eight, Fragment(staged_.at<Fragment>(row, col)));
  }

  // This is the global address space. A store that might alias LDS would stall the next LDS read.
  template <class Element, class Words>
  __device__ auto& at(const gmm_matrix& matrix, int row, int col) const {
    Element* first = static_cast<Element*>(matrix.data) + (row_ + row) * matrix.row_stride + col;
    return *(__attribute__((address_space(1))) Words*)first;
  }

  template <class Element>
  __device__ void put(const gmm_matrix& to, int row, int col,
                      const experts::Vector<Element>& vector) const {
    using Words = Vector<uint32_t, experts::Vector<Element>::kWords>;
    at<Element, Words>(to, row, col) = __builtin_bit_cast(Words, vector);
  }

  __device__ void put(const gmm_matrix& to, int row, const HiddenPlace& place,
                      const Hidden& hidden) const {
    put(to, row, place.cols[0], hidden.first);
    if (place.counts[1] > 0) put(to, row, place.cols[1], hidden.second);
  }

  __device__ Hidden saved(int row, const HiddenPlace& place) const {
    const auto get = [&](int col) {
      const Fragment words = at<T, Fragment>(params_.activation.hidden, row, col);
      return __builtin_bit_cast(Eight, words);
    };
    Hidden hidden{get(place.cols[0])};
    if (place.counts[1] > 0) hidden.second = get(place.cols[1]);
    return hidden;
  }

  __device__ const gmm_matrix& activations() const { return params_.output.d.first; }

  // It reads the formula anew for each row, since scalar registers cannot hold all of its cases.
  template <class Compute>
  __device__ __forceinline__ static auto with_formula(Compute compute) {
    decltype(compute(gmm_formula{})) result;
    experts::specialize(params().activation.formula, [&](const gmm_formula& formula) {
      [[clang::always_inline]] result = compute(formula);
    });
    return result;
  }

  __device__ __forceinline__ void activate() const {
    const gmm_activation& activation = params_.activation;
    const gmm_gating gating = activation.formula.gating;
    const unsigned thread = thread_index(), halvings = gating != GMM_UNGATED;
    const unsigned across = kVectors >> halvings;
    const int own_col = thread % across * kVectorCols, col = (col_ >> halvings) + own_col;
    if (col >= activation.width) return;
    const HiddenPlace here(gating, kTileN / 2, own_col);
    const HiddenPlace there(gating, activation.width, col);
#pragma nounroll
    for (int row = thread / across; row < rows_; row += kThreads / across) {
      Hidden hidden{staged(row, here.cols[0])};
      if (halvings) hidden.second = staged(row, here.cols[1]);
      if (!kIsFp8<Input> && activation.hidden.data) put(activation.hidden, row, there, hidden);
      const Eight values = with_formula([&](const gmm_formula& formula) {
        return Eight::rounded(experts::activate(formula, hidden).values);
      });
      if constexpr (kIsFp8<Input>) {
        quantize(values.to_floats(), row, col);
      } else {
        put(activations(), row, col, values);
      }
    }
  }

  // The width is whole blocks, so all lanes of a team come here together.
  __device__ __forceinline__ void quantize(const experts::Floats& values, int row, int col) const {
    const unsigned largest = experts::team_largest(experts::largest_of(values, 0));
    const experts::Divisor scale(experts::scale_for(largest, Input::kLargest));
    put(activations(), row, col, experts::quantized<Input>(values, scale));
    if (col % GMM_BLOCK == 0) put_for_block(params_.d_scales, row, col, scale.value);
  }

  __device__ void put_for_block(const gmm_matrix& to, int row, int col, float value) const {
    using Global = __attribute__((address_space(1))) float;
    *(Global*)experts::element_at<float>(to, row_ + row, col / GMM_BLOCK) = value;
  }

  // Lanes past the last column repeat it and store nothing, since they join their team's sum.
  __device__ __forceinline__ void differentiate() const {
    constexpr int kRowsAtOnce = kThreads / kVectors;
    const gmm_activation& activation = params_.activation;
    const unsigned thread = thread_index();
    const int col = col_ + thread % kVectors * kVectorCols, width = activation.width;
    const int read_col = min(col, width - kVectorCols);
    const HiddenPlace there(activation.formula.gating, width, read_col);
    int row = thread / kVectors;
    Hidden next = saved(min(row, rows_ - 1), there);
#pragma nounroll
    for (; row < rows_; row += kRowsAtOnce) {
      const Hidden hidden = next;
      const float weight = activation.weight_of_row[row_ + row];
      next = saved(min(row + kRowsAtOnce, rows_ - 1), there);
      const Eight unweighted = staged(row, read_col - col_);
      const auto [gradient, weighted, partial] = with_formula([&](const gmm_formula& formula) {
        return experts::differentiate(formula, hidden, unweighted, weight);
      });
      const float sum = experts::team_sum(col < width ? partial : 0);
      if (col >= width) continue;
      if (activations().data) put(activations(), row, col, weighted);
      put(activation.hidden_gradient, row, there, gradient);
      if (col % GMM_BLOCK == 0) put_for_block(activation.partials, row, col, sum);
    }
  }

  const Params& params_;
  Staged staged_;
  int row_, rows_, col_;  // the staged rows, in the coordinates of the whole problem
};

}  // namespace groupmm::pipelined
