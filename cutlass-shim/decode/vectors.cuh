// The epilogues' arithmetic on a vector of neighbouring elements in a row of D.
#pragma once

#include <cutlass/array.h>

#include "operand.cuh"

namespace groupmm::decode {

template <class T, int kLength>
using Vector = cutlass::AlignedArray<T, kLength>;

template <int kLength, class T>
__device__ __forceinline__ Vector<T, kLength>& vector_at(T& first) {
  __builtin_assume(__isGlobal(&first));
  return reinterpret_cast<Vector<T, kLength>&>(first);
}

template <int kLength>
using Values = cutlass::Array<float, kLength>;

template <class Input, int kLength>
__device__ __forceinline__ Values<kLength> bias_vector(const Output& output, const Tile& tile,
                                                       int col) {
  Values<kLength> bias{};
  if (tile.group >= output.biased_groups) return bias;
#pragma unroll
  for (int i = 0; i < kLength; ++i) bias[i] = output.bias_at<Input>(tile, col + i);
  return bias;
}

// Applies the scale and the bias. Only the first `valid` accumulators count; the rest may be NaN.
template <int kLength>
__device__ __forceinline__ Values<kLength> scale_and_bias(Values<kLength> acc, int valid,
                                                          float scale,
                                                          const Values<kLength>& bias) {
#pragma unroll
  for (int i = 0; i < kLength; ++i) acc[i] = i < valid ? fmaf(scale, acc[i], bias[i]) : bias[i];
  return acc;
}

template <class T, int kLength>
__device__ __forceinline__ Values<kLength> plus(Values<kLength> values, Vector<T, kLength> old) {
  const Values<kLength> addend = cutlass::NumericArrayConverter<float, T, kLength>()(old);
#pragma unroll
  for (int i = 0; i < kLength; ++i) values[i] += addend[i];
  return values;
}

// The only rounding of the result.
template <class T, int kLength>
__device__ __forceinline__ Vector<T, kLength> downcast_vector(const Values<kLength>& values) {
  return {cutlass::NumericArrayConverter<T, float, kLength>()(values)};
}

}  // namespace groupmm::decode
