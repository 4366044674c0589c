// An expert's activation and its derivatives, a vector at a time, for the auxiliary kernels and for
// Hopper's fused epilogue.
#pragma once

#include <cmath>

#include "fast_math.cuh"
#include "vectors.cuh"

namespace groupmm::experts {

// What one vector of activations is made from: its gates and then its ups, or both in turn.
template <class T>
struct Hidden {
  Vector<T> first, second;
};

// Where its two vectors begin, and how many columns they have, for `count` activations.
struct HiddenPlace {
  int cols[2], counts[2];

  __device__ HiddenPlace(const gmm_activation& activation, int col, int count)
      : HiddenPlace(activation.formula.gating, activation.width, col, count) {}

  __device__ HiddenPlace(gmm_gating gating, int width, int col, int count = kVectorCols) {
    const bool is_interleaved = gating == GMM_INTERLEAVED;
    cols[0] = is_interleaved ? 2 * col : col;
    cols[1] = cols[0] + (is_interleaved ? kVectorCols : width);
    counts[0] = is_interleaved ? 2 * count : count;
    counts[1] = is_interleaved ? counts[0] - kVectorCols : gating == GMM_HALVES ? count : 0;
  }
};

// Turns two vectors whose elements alternate into a vector of each kind, or back.
template <bool kSeparates, class T>
__device__ __forceinline__ Hidden<T> regroup(const gmm_formula& formula, Hidden<T> from) {
  if (formula.gating != GMM_INTERLEAVED) return from;
  Hidden<T> to{};
#pragma unroll
  for (int i = 0; i < 2 * kVectorCols; ++i) {
    const int apart = i % 2 * kVectorCols + i / 2;
    const int source = kSeparates ? i : apart, target = kSeparates ? apart : i;
    const auto bits = (source < kVectorCols ? from.first : from.second).get(source % kVectorCols);
    (target < kVectorCols ? to.first : to.second).set(target % kVectorCols, bits);
  }
  return to;
}

// Calls `use` with the formula. The commonest are rebuilt from constants, so that the compiler
// leaves out all that they do not need.
template <class Use>
__device__ __forceinline__ void specialize(const gmm_formula& given, Use use) {
  const bool is_linear = given.function == GMM_SIGMOID_WEIGHTED && given.cubic == 0 &&
                         !given.clamps_after && given.up_softcap == 0;
  if (is_linear && given.gating == GMM_HALVES && given.linear == 1 && given.limit == INFINITY &&
      given.up_offset == 0) {
    use(gmm_formula{GMM_SIGMOID_WEIGHTED, GMM_HALVES, 1, 0, INFINITY, -0.f});
  } else if (is_linear && given.gating == GMM_HALVES) {
    use(gmm_formula{GMM_SIGMOID_WEIGHTED, GMM_HALVES, given.linear, 0, given.limit,
                    given.up_offset});
  } else if (is_linear && given.gating == GMM_INTERLEAVED) {
    use(gmm_formula{GMM_SIGMOID_WEIGHTED, GMM_INTERLEAVED, given.linear, 0, given.limit,
                    given.up_offset});
  } else {
    use(given);
  }
}

// An activation function's values, and its slopes.
struct Evaluated {
  Floats heights, slopes;
};

// Turns x into cap * tanh(x / cap), and returns the slope of that.
__device__ __forceinline__ float soft_cap(float& x, float cap) {
  const float bounded = tanhf(x * fast_reciprocal(cap));
  x = cap * bounded;
  return fmaf(-bounded, bounded, 1);
}

// A NaN stays one.
__device__ __forceinline__ Evaluated evaluate(const gmm_formula& formula, const Floats& xs) {
  constexpr float kRootHalf = 0.70710678f, kPeakDensity = 0.39894228f, kLog2E = 1.44269504f;
  Evaluated evaluated;
  const auto each = [&](auto at) {
#pragma unroll
    for (int i = 0; i < kVectorCols; ++i) at(xs[i], evaluated.heights[i], evaluated.slopes[i]);
  };
  if (formula.function == GMM_SIGMOID_WEIGHTED) {
    each([&](float x, float& height, float& slope) {
      // The sigmoid is flat long before this bound, which keeps the cubic term finite.
      const float bend = formula.cubic == 0 ? -0.f : formula.cubic * fminf(x * x, 1e4f);
      const float power = x * (-kLog2E * (formula.linear + bend));
      const float sigmoid = fast_reciprocal(1 + fast_exp2(power));
      height = x * sigmoid;
      slope = fmaf(fmaf(-height, sigmoid, height), formula.linear + 3 * bend, sigmoid);
    });
  } else if (formula.function == GMM_SOFT_CAPPED_SILU) {
    each([&](float x, float& height, float& slope) {
      const float sigmoid = fast_reciprocal(1 + fast_exp2(-kLog2E * x));
      const float cap_slope = soft_cap(x, formula.gate_softcap);
      height = x * sigmoid;
      slope = fmaf(cap_slope - height, sigmoid, height);
    });
  } else if (formula.function == GMM_GELU) {
    each([&](float x, float& height, float& slope) {
      const float below = fmaf(0.5f, erff(x * kRootHalf), 0.5f);
      height = x * below;
      slope = fmaf(x * kPeakDensity, fast_exp2(-0.5f * kLog2E * x * x), below);
    });
  } else {
    const bool squares = formula.function == GMM_SQUARED_RELU;
    each([&](float x, float& height, float& slope) {
      const float positive = x < 0 ? 0 : x;
      height = squares ? positive * positive : positive;
      slope = squares ? 2 * positive : x <= 0 ? 0 : 1;
    });
  }
  return evaluated;
}

// A vector of activations, and their slopes. What a caller does not use is never computed.
struct Activated {
  Floats values, by_gate, by_up;
};

template <class T>
__device__ __forceinline__ Activated activate(const gmm_formula& formula, Hidden<T> hidden) {
  hidden = regroup<true>(formula, hidden);
  const Floats gates = hidden.first.to_floats(), ups = hidden.second.to_floats();
  const float limit = formula.limit, gate_limit = formula.clamps_after ? INFINITY : limit;
  Floats clamped;
#pragma unroll
  for (int i = 0; i < kVectorCols; ++i) clamped[i] = gates[i] > gate_limit ? gate_limit : gates[i];
  Evaluated function = evaluate(formula, clamped);
  if (formula.clamps_after) {
#pragma unroll
    for (int i = 0; i < kVectorCols; ++i) {
      if (function.heights[i] > limit) function.heights[i] = limit, function.slopes[i] = 0;
    }
  }
  Activated result;
  Floats terms;
#pragma unroll
  for (int i = 0; i < kVectorCols; ++i) {
    const bool is_past = fabsf(ups[i]) > limit;
    terms[i] = is_past ? copysignf(limit, ups[i]) : ups[i];
    result.by_up[i] = is_past ? 0 : function.heights[i];
  }
  if (formula.up_softcap != 0) {
#pragma unroll
    for (int i = 0; i < kVectorCols; ++i) result.by_up[i] *= soft_cap(terms[i], formula.up_softcap);
  }
#pragma unroll
  for (int i = 0; i < kVectorCols; ++i) {
    const float up = terms[i] + formula.up_offset;
    result.values[i] = function.heights[i] * up;
    result.by_gate[i] = gates[i] > gate_limit ? 0 : function.slopes[i] * up;
  }
  return result;
}

template <class T>
struct Differentiated {
  Hidden<T> gradient;
  Vector<T> weighted_activations;
  float partial;  // this lane's partial sum of the routing weight's gradient
};

// `gradient` is that of the activations, but for the row's weight.
template <class T, class Gradient>
__device__ __forceinline__ Differentiated<T> differentiate(const gmm_formula& formula,
                                                           Hidden<T> hidden,
                                                           Vector<Gradient> gradient,
                                                           float weight) {
  Activated at = activate(formula, hidden);
  const Floats unweighted = gradient.to_floats();
  float partial = 0;
#pragma unroll
  for (int i = 0; i < kVectorCols; ++i) {
    partial = fmaf(unweighted[i], at.values[i], partial);
    at.values[i] *= weight;
    at.by_gate[i] *= weight * unweighted[i];
    at.by_up[i] *= weight * unweighted[i];
  }
  const Hidden<T> apart{Vector<T>::rounded(at.by_gate), Vector<T>::rounded(at.by_up)};
  return {regroup<false>(formula, apart), Vector<T>::rounded(at.values), partial};
}

template <class T>
__device__ __forceinline__ Hidden<T> load_hidden(const gmm_activation& activation, int row,
                                                 const HiddenPlace& place) {
  return {load<T>(activation.hidden, row, place.cols[0], place.counts[0]),
          load<T>(activation.hidden, row, place.cols[1], place.counts[1])};
}

// So many activations of a row of `hidden`. `formula` is the activation's own, or its
// specialisation.
template <class T>
__device__ __forceinline__ Vector<T> activations_at(const gmm_activation& activation,
                                                    const gmm_formula& formula, int row, int col,
                                                    int count) {
  const HiddenPlace place(formula.gating, activation.width, col, count);
  return Vector<T>::rounded(activate(formula, load_hidden<T>(activation, row, place)).values);
}

}  // namespace groupmm::experts
