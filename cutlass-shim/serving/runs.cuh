// Neighbouring elements of an output's row, which move as one vector.
#pragma once

#include <cutlass/array.h>

#include "operand.cuh"

namespace groupmm::serving {

template <class T, int kLength>
using Run = cutlass::AlignedArray<T, kLength>;

template <int kLength, class T>
__device__ __forceinline__ Run<T, kLength>& run_at(T& first) {
  __builtin_assume(__isGlobal(&first));
  return reinterpret_cast<Run<T, kLength>&>(first);
}

template <int kLength>
using Values = cutlass::Array<float, kLength>;

template <class Input, int kLength>
__device__ __forceinline__ Values<kLength> bias_run(const Output& output, const Tile& tile,
                                                    int col) {
  Values<kLength> bias{};
  if (tile.group >= output.biased_groups) return bias;
#pragma unroll
  for (int i = 0; i < kLength; ++i) bias[i] = output.bias_at<Input>(tile, col + i);
  return bias;
}

// Only the first `summed` are sums. The others may be anything, NaN too.
template <int kLength>
__device__ __forceinline__ Values<kLength> finished(Values<kLength> sums, int summed, float scale,
                                                    const Values<kLength>& bias) {
#pragma unroll
  for (int i = 0; i < kLength; ++i) sums[i] = i < summed ? fmaf(scale, sums[i], bias[i]) : bias[i];
  return sums;
}

template <class T, int kLength>
__device__ __forceinline__ Values<kLength> plus(Values<kLength> values, Run<T, kLength> old) {
  const Values<kLength> widened = cutlass::NumericArrayConverter<float, T, kLength>()(old);
#pragma unroll
  for (int i = 0; i < kLength; ++i) values[i] += widened[i];
  return values;
}

// The one rounding.
template <class T, int kLength>
__device__ __forceinline__ Run<T, kLength> rounded(const Values<kLength>& values) {
  return {cutlass::NumericArrayConverter<T, float, kLength>()(values)};
}

}  // namespace groupmm::serving
