// The arithmetic of quantising to FP8. A scale is the largest magnitude over the format's largest
// value.
#pragma once

#include <cfloat>

#include "fp8.cuh"
#include "vectors.cuh"

namespace groupmm::experts {

// As bits, magnitudes keep their order, and NaN is the largest.
__device__ inline unsigned largest_of(const Floats& values, unsigned largest) {
#pragma unroll
  for (const float value : values.values) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(reinterpret_cast<float&>(largest)) : "f"(fabsf(value)));
#else
    largest = max(largest, __float_as_uint(fabsf(value)));
#endif
  }
  return largest;
}

// Over each run of lanes that have so many columns together. The whole warp calls it.
__device__ inline unsigned team_largest(unsigned own, int cols = GMM_BLOCK) {
#pragma unroll
  for (int distance = 1; distance < kTeamLanes; distance *= 2) {
    const unsigned other = of_lane(lane() ^ distance, own);
    if (distance * kVectorCols < cols) own = max(own, other);
  }
  return own;
}

// `most` is the format's largest value.
__device__ inline float scale_for(unsigned largest, float most) {
  const float scale = __uint_as_float(largest) / most;
  return scale < FLT_MIN ? FLT_MIN : scale;
}

// Divides many values by one scale, in a few instructions each. One correction makes a product with
// the reciprocal the correctly rounded quotient, unless the remainder underflows. Tiny scales are
// raised so that this happens only to values that quantise to zero.
struct Divisor {
  float value, raise, raised, reciprocal;

  __device__ explicit Divisor(float scale)
      : value(scale),
        raise(scale < 0x1p-64f ? 0x1p64f : 1),
        raised(scale * raise),
        reciprocal(1 / raised) {
    // Under an infinite scale a quotient is 0, and needs no correction.
    if (reciprocal == 0) raised = 0;
  }

  __device__ float divide(float dividend) const {
    dividend *= raise;
    const float quotient = dividend * reciprocal;
    return fmaf(-fmaf(quotient, raised, -dividend), reciprocal, quotient);
  }
};

template <class Element>
__device__ __forceinline__ Vector<uint8_t> quantized(Floats values, const Divisor& scale) {
#pragma unroll
  for (float& value : values.values) value = scale.divide(value);
  Vector<uint8_t> vector{};
#if __CUDA_ARCH__ >= 890
  if constexpr (std::is_same_v<Element, e4m3>) {
#pragma unroll
    for (int i = 0; i < kVectorCols; i += 4) {
      asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
          "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
          : "=r"(vector.words[i / 4])
          : "f"(values[i]), "f"(values[i + 1]), "f"(values[i + 2]), "f"(values[i + 3]));
    }
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < kVectorCols; ++i) vector.set(i, Element(values[i]).bits);
  }
  return vector;
}

}  // namespace groupmm::experts
