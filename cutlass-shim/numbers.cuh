// The element types, and conversions that round to nearest even.
#pragma once

#include <cutlass/numeric_conversion.h>
#include <cutlass/numeric_types.h>

namespace groupmm {

using bf16 = cutlass::bfloat16_t;
using f16 = cutlass::half_t;
using f32 = float;
using tf32 = cutlass::tfloat32_t;

template <class T>
__device__ __forceinline__ float upcast(T value) {
  return float(value);
}

template <class T>
__device__ __forceinline__ T downcast(float value) {
  return T(value);
}

// Two 16-bit values as they lie in memory.
template <class T>
__device__ __forceinline__ uint32_t downcast_pair(float first, float second) {
  const auto pair = cutlass::NumericArrayConverter<T, float, 2>::convert({{first, second}});
  return reinterpret_cast<const uint32_t&>(pair);
}

template <class T>
__device__ __forceinline__ T from_bits(uint16_t bits) {
  return T::bitcast(bits);
}

}  // namespace groupmm
