// From a tile's sums in LDS to D, through any activation.
#pragma once

#include "config.cuh"
#include "experts/activation.cuh"

namespace groupmm::decode {

using experts::Floats, experts::kVectorCols;

// Of column `col` of B. The tail has none.
template <class Input>
__device__ __forceinline__ float bias_of(const Params& params, int group, int col) {
  return params.scales.bias_at<Input>(params.output, {.group = group, .n = INT_MAX}, col);
}

// As the tokens' type would store it.
template <class Input>
__device__ __forceinline__ float rounded_to_tokens(const Params& params, float value) {
  const bool is_f16 = kIsFp8<Input> ? params.tokens_are_f16 : std::is_same_v<Input, f16>;
  return is_f16 ? upcast(downcast<f16>(value)) : upcast(downcast<bf16>(value));
}

// Writes `count` columns of a row of D from `col` on, and at most a vector. `sums_at` gives the
// sums that begin so many columns later in a tile of `tile_cols`.
template <class Input, bool kMayActivate, class SumsAt>
__device__ __forceinline__ void store_vector(const Params& params, int row, int col, int count,
                                             int tile_cols, SumsAt sums_at) {
  Floats values = sums_at(0);
  if (kMayActivate && params.has_activation) {
    Floats ups = params.columns.is_gated ? sums_at(tile_cols / 2) : Floats{};
#pragma unroll
    for (int i = 0; i < kVectorCols; ++i) {
      values[i] = rounded_to_tokens<Input>(params, values[i]);
      ups[i] = rounded_to_tokens<Input>(params, ups[i]);
    }
    gmm_formula formula = params.formula;
    formula.gating = GMM_HALVES;
    using Wide = experts::Vector<f32>;
    values = experts::activate<f32>(formula, {Wide::rounded(values), Wide::rounded(ups)}).values;
  }
  params.scales.visit<Input>(params.output, Tile{}, [&]<class T>(Matrix<T> d) {
    experts::store(params.output.d.first, row, col, count, experts::Vector<T>::rounded(values));
  });
}

__device__ __forceinline__ Floats vector_at(const float* sums) {
  return *static_cast<const Floats*>(__builtin_assume_aligned(sums, sizeof(Sums)));
}

}  // namespace groupmm::decode
