// A warp's epilogue: alpha and the bias, and then a store or an activation. It stores straight from
// registers, and activates several rows at once.
#pragma once

#include "../stream_k/quantized_producer.cuh"
#include "../stream_k/upcast.cuh"
#include "experts/activation.cuh"

namespace groupmm::decode::round_robin {

using namespace stream_k;

template <class Config>
class TallEpilogue {
  using Input = typename Config::Input;
  using Sums = Accumulators<Config>;

 public:
  // Begins to load the tile's bias and global scales. A mainloop leaves a register for only one, so
  // lane `4 * g + t` takes a bias or a global scale for one column of pair `g`.
  __device__ __forceinline__ static uint32_t read_terms(const Params& params,
                                                        const WarpTile& tile) {
    const unsigned own = thread_index();
    const int group = tile.m_tile.group, pair = tile.first_pair + own / 4 % 8;
    const int col = params.columns.of(pair, own % 2);
    const auto read = [&](auto type, const auto& stack) -> uint32_t {
      return static_cast<const decltype(type)*>(
          stack.first.data)[group * stack.group_stride + col * stack.first.col_stride];
    };
    const Output& output = params.output;
    if (pair >= params.columns.pairs) return 0;
    if (own % 4 >= 2)
      return has_global_scales(params) ? read(uint32_t(), params.quantized.global_scales) : 0;
    if (output.biased_groups == 0) return 0;
    return output.bias_is_f32 ? read(uint32_t(), output.bias) : read(uint16_t(), output.bias);
  }

  __device__ TallEpilogue(const Params& params, uint32_t terms) : params_(params), bits_(terms) {}

  __device__ __forceinline__ void store(const WarpTile& tile, Sums& acc) const {
    const unsigned own = thread_index();
    const float term = own % 4 >= 2 ? alpha() : params_.output.template bias_value<Input>(bits_);
    const auto of_quad = [&](int i) { return of_lane(own / 4 * 4 + i, term); };
    const float2 bias{of_quad(0), of_quad(1)}, alpha{of_quad(2), of_quad(3)};
    const int pair = tile.first_pair + own / 4 % 8, first = own % 4 * 2;
    if (pair >= params_.columns.pairs) return;
    const Place place{tile.m_tile.first_row + first, tile.m_tile.rows - first, pair};
    const auto result = [&](int i) {
      const auto& own = acc.values[i / 2][0];
      return float2{fmaf(alpha.x, own[0][i % 2], bias.x), fmaf(alpha.y, own[1][i % 2], bias.y)};
    };
    if (params_.has_activation) {
      activate(place, acc, result);
    } else if (params_.output.is_f32) {
      put<2 * Config::kMmasM>(place, result);
    } else {
      put<2 * Config::kMmasM>(place, [&](int i) {
        const float2 pair = result(i);
        return downcast_pair<Input>(pair.x, pair.y);
      });
    }
  }

 private:
  __device__ static bool has_global_scales(const Params& params) {
    return params.quantized.codes == Codes::kNvfp4;
  }

  __device__ float alpha() const {
    const float global =
        has_global_scales(params_) ? nvfp4_factor<Input>(__uint_as_float(bits_)) : 1;
    return effective_alpha(params_.output.alpha * global, params_.k);
  }

  // A lane's first row of D, how many rows the tile has from there on, and the index of its item in
  // each.
  struct Place {
    int row, rows, item;
  };

  // Stores `value(i)` in each of a lane's first `kCount` rows.
  template <int kCount, class Value>
  __device__ __forceinline__ void put(Place place, Value value) const {
    using Item = decltype(value(0));
    const gmm_matrix& d = params_.output.d.first;
    const uint32_t ld_bytes = d.row_stride * (sizeof(Item) == sizeof(float2) ? 4 : 2);
    Item* const first = strided_at(static_cast<Item*>(d.data) + place.item, ld_bytes, place.row);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = i / 2 * kMmaRows + i % 2;
      if ((row % 32 == 0 || row == 8 || row == 16) && row >= place.rows) break;
      if (row < place.rows) *strided_at(first, ld_bytes, row) = value(i);
    }
  }

  // The accumulators move down the array, so that an activation's code need exist only once.
  template <class Result>
  __device__ __forceinline__ void activate(Place place, Sums& acc, Result result) const {
    using Vector = experts::Vector<Input>;
    constexpr int kCount = std::max(Config::kMmasM / 2, 2), kRows = kCount / 2 * kMmaRows;
    const bool is_gated = params_.formula.gating != GMM_UNGATED;
    gmm_formula formula = params_.formula;
    formula.gating = GMM_HALVES;
#pragma unroll 1
    for (; place.rows > 0; place.row += kRows, place.rows -= kRows) {
      // A pair is a gate and its up, or else two ungated inputs, which take turns.
#pragma unroll 1
      for (int turn = 0; turn < (is_gated ? 1 : 2); ++turn) {
        experts::Floats gates{}, ups{};
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          gates[i] = turn ? result(i).y : result(i).x;
          ups[i] = is_gated ? result(i).y : 0;
        }
        const experts::Hidden<Input> hidden{Vector::rounded(gates), Vector::rounded(ups)};
        experts::Floats values;
        experts::specialize(formula, [&](const gmm_formula& special) {
          values = experts::activate(special, hidden).values;
        });
        put<kCount>({place.row, place.rows, is_gated ? place.item : 2 * place.item + turn},
                    [&](int i) { return uint16_t(downcast_pair<Input>(values[i], 0)); });
      }
      if (place.rows <= kRows) break;
#pragma unroll
      for (int i = 2 * kCount; i < Sums::kCount; ++i) acc[i - 2 * kCount] = acc[i];
    }
  }

  const Params& params_;
  const uint32_t bits_;
};

}  // namespace groupmm::decode::round_robin
