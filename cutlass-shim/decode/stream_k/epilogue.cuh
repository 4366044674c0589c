// A warp's epilogue: alpha and the bias, and then a store, an activation, or a slot's term of its
// token's sum.
#pragma once

#include "experts/activation.cuh"
#include "tiles.cuh"
#include "upcast.cuh"

namespace groupmm::decode::stream_k {

template <class Config>
class Epilogue {
  using Scheduler = typename Config::Scheduler;
  using Input = typename Config::Input;
  // A lane's values in one row: a pair of columns for each MMA.
  using Row = float2[Config::kMmasN];
  static constexpr int kPairs = Config::kPairs;

 public:
  // A tile's bias and NVFP4's global scales, whose loads are not waited for until they are used.
  struct Bias {
    uint32_t bits[Config::kMmasN][2];
    float global_scales[2];
  };

  // A sum keeps each slot's row in `terms` until the CTA has them all.
  __device__ Epilogue(const Params& params, const Scheduler& scheduler, float2* terms,
                      const Tiles& tiles)
      : params_(params),
        scheduler_(scheduler),
        terms_(terms),
        first_pair_(tiles.first_pair),
        end_pair_(tiles.end_pair) {}

  __device__ __forceinline__ Bias read_bias(const Cursor& at) const {
    Bias bias{};
    const auto col = [&](int i) {
      return params_.columns.of(min(own_pair(at) + i / 2 * 8, at.end_pair - 1), i % 2);
    };
    if (has_global_scales()) {
      const gmm_stack& all = params_.quantized.global_scales;
      const float* own = static_cast<float*>(all.first.data) + at.m_tile.group * all.group_stride;
      for (int i = 0; i < 2; ++i) bias.global_scales[i] = own[col(i) * all.first.col_stride];
    }
    if (params_.output.biased_groups == 0) return bias;
    const Tile whole{.group = at.m_tile.group, .n = INT32_MAX};
#pragma unroll
    for (int i = 0; i < 2 * Config::kMmasN; ++i) {
      bias.bits[i / 2][i % 2] = params_.output.bias_bits(whole, col(i));
    }
    return bias;
  }

  __device__ __forceinline__ void store(const Cursor& at, const Bias& bits,
                                        Accumulators<Config> acc) const {
    Row bias;
#pragma unroll
    for (int n = 0; n < Config::kMmasN; ++n) bias[n] = bias_of(bits, n);
    const float2 alpha = alpha_of(bits);
    // The accumulators move down the array, so that an activation's code need exist only once.
#pragma unroll(Config::kMayActivate ? 1 : 2 * Config::kMmasM)
    for (int i = 0; i < 2 * Config::kMmasM; ++i) {
      if (i / 2 * kMmaRows + i % 2 >= at.m_tile.rows) break;
      const int own = i / 2 * kMmaRows + i % 2 + unsigned(lane()) % 4 * 2;
      Row row;
#pragma unroll
      for (int n = 0; n < Config::kMmasN; ++n) {
        const auto& pair = acc.values[0][n];
        row[n] = {fmaf(alpha.x, i % 2 ? pair[0][1] : pair[0][0], bias[n].x),
                  fmaf(alpha.y, i % 2 ? pair[1][1] : pair[1][0], bias[n].y)};
      }
      if (own < at.m_tile.rows) put(at, scheduler_.row_of_d(at.m_tile.first_row + own), row);
      if (i % 2 == 0) continue;
#pragma unroll
      for (int j = Config::kMmasN * 4; j < acc.kCount; ++j) acc[j - Config::kMmasN * 4] = acc[j];
    }
  }

  // The whole CTA calls it, once all terms are there. Each token adds its own in order.
  __device__ __forceinline__ void store_sums() const {
    const gmm_slots& slots = scheduler_.slots();
    for (int i = threadIdx.x; i < slots.tokens * pairs_across(); i += blockDim.x) {
      const int token = params_.tiles_across.div(unsigned(i) / kPairs),
                pair = i - token * pairs_across();
      float2 sum{};
#pragma unroll 4
      for (int slot = token * slots.top_k; slot < (token + 1) * slots.top_k; ++slot) {
        const float2 term = terms_[slot * pairs_across() + pair];
        const float weight = scheduler_.weight(slot);
        if (scheduler_.is_local(slot)) {
          sum = {fmaf(weight, term.x, sum.x), fmaf(weight, term.y, sum.y)};
        }
      }
      if (first_pair_ + pair < end_pair_) put_pair(token, first_pair_ + pair, sum);
    }
  }

  // The whole grid calls it, for the rows past the last offset.
  __device__ void zero_rows(int first, int end) const {
    for (int row = first + blockIdx.x; row < end; row += gridDim.x) {
      for (int pair = threadIdx.x; pair < params_.columns.pairs; pair += blockDim.x) {
        put_pair(row, pair, {});
      }
    }
  }

 private:
  __device__ bool has_global_scales() const {
    return Config::kDequantizes && params_.quantized.codes == Codes::kNvfp4;
  }

  // For the two columns of one of a lane's MMAs.
  __device__ __forceinline__ float2 bias_of(const Bias& bits, int n) const {
    const Output& output = params_.output;
    const auto value = [&](uint32_t own) {
      return params_.scales.bias_is_f16 ? output.bias_value<f16>(own)
                                        : output.bias_value<bf16>(own);
    };
    return output.biased_groups > 0 ? float2{value(bits.bits[n][0]), value(bits.bits[n][1])}
                                    : float2{};
  }

  __device__ __forceinline__ float2 alpha_of(const Bias& bits) const {
    const auto of = [&](float global_scale) {
      const float alpha = params_.output.alpha;
      return effective_alpha(
          has_global_scales() ? alpha * nvfp4_factor<Input>(global_scale) : alpha, params_.k);
    };
    return {of(bits.global_scales[0]), of(bits.global_scales[1])};
  }

  __device__ int pairs_across() const { return params_.tiles_across * kPairs; }

  // That of this lane's first MMA. Each further MMA's lies 8 later.
  __device__ static int own_pair(const Cursor& at) { return at.first_pair + unsigned(lane()) / 4; }

  __device__ bool tokens_are_f16() const {
    return kIsFp8<Input> ? params_.token_dtype == GMM_F16 : std::is_same_v<Input, f16>;
  }

  __device__ uint32_t downcast_to_tokens(float2 pair) const {
    return tokens_are_f16() ? downcast_pair<f16>(pair.x, pair.y)
                            : downcast_pair<bf16>(pair.x, pair.y);
  }

  __device__ float2 rounded(float2 pair) const {
    const uint32_t bits = downcast_to_tokens(pair);
    const auto value = [&](uint16_t own) {
      return tokens_are_f16() ? upcast(from_bits<f16>(own)) : upcast(from_bits<bf16>(own));
    };
    return {value(bits), value(bits >> 16)};
  }

  template <class T>
  __device__ T* row_of_d(int row) const {
    const gmm_matrix& d = params_.output.d.first;
    return static_cast<T*>(d.data) + row * d.row_stride;
  }

  __device__ __forceinline__ void put_pair(int row, int pair, float2 values) const {
    if (params_.output.is_f32) {
      reinterpret_cast<float2*>(row_of_d<float>(row))[pair] = values;
    } else {
      reinterpret_cast<uint32_t*>(row_of_d<uint16_t>(row))[pair] = downcast_to_tokens(values);
    }
  }

  __device__ __forceinline__ void put(const Cursor& at, int row, Row& values) const {
    const bool activates = Config::kMayActivate && params_.has_activation;
    const bool is_gated = activates && params_.formula.gating != GMM_UNGATED;
    if (activates) activate(is_gated, values);
#pragma unroll
    for (int n = 0; n < Config::kMmasN; ++n) {
      const int pair = own_pair(at) + 8 * n;
      if (pair >= at.end_pair) break;
      if (scheduler_.sums()) {
        // f16 lacks the range for a row that has yet to be weighted.
        terms_[row * pairs_across() + pair - first_pair_] =
            tokens_are_f16() ? values[n] : rounded(values[n]);
      } else if (is_gated) {
        row_of_d<uint16_t>(row)[pair] = downcast_to_tokens(values[n]);
      } else {
        put_pair(row, pair, values[n]);
      }
    }
  }

  // A pair is a gate and its up, whose activation replaces the gate, or else two ungated inputs.
  __device__ __forceinline__ void activate(bool is_gated, Row& values) const {
    experts::Floats gates{}, ups{};
#pragma unroll
    for (int n = 0; n < Config::kMmasN; ++n) {
      const float2 pair = rounded(values[n]);
      gates[2 * n] = pair.x;
      gates[2 * n + 1] = pair.y;
      ups[2 * n] = is_gated ? pair.y : 0;
    }
    gmm_formula formula = params_.formula;
    formula.gating = GMM_HALVES;
    using Vector = experts::Vector<f32>;
    const experts::Floats activations =
        experts::activate<f32>(formula, {Vector::rounded(gates), Vector::rounded(ups)}).values;
#pragma unroll
    for (int n = 0; n < Config::kMmasN; ++n) {
      values[n] = {activations[2 * n], activations[2 * n + 1]};
    }
  }

  const Params& params_;
  const Scheduler& scheduler_;
  float2* const terms_;
  const int first_pair_, end_pair_;
};

}  // namespace groupmm::decode::stream_k
