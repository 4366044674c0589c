// The element types, and conversions that round to nearest even. All of ck_tile is included after
// this file, which configures it.
#pragma once

// Without this, ck_tile truncates to bf16.
#define CK_TILE_USE_LLVM_BUILTIN_BF16 1
// With this, a load of padding gets an out-of-range offset and returns zeros, so no instruction has
// to wait for the result and mask it.
#define CK_TILE_EXPERIMENTAL_USE_BUFFER_LOAD_OOB_CHECK_OFFSET_TRICK 1

#include <hip/hip_runtime.h>

#include <ck_tile/core/arch/arch.hpp>

// ck_tile reads this from the wave's first lane, which the compiler may not hoist out of a loop. So
// every LDS address that depends on it would be recomputed in each k-block.
template <>
__device__ inline ck_tile::index_t ck_tile::get_warp_id(bool_constant<true>) {
  return threadIdx.x / get_warp_size();
}

#include <ck_tile/core.hpp>

namespace groupmm {

using bf16 = ck_tile::bf16_t;
using f16 = ck_tile::half_t;
using f32 = float;

template <class T>
__device__ __forceinline__ float upcast(T value) {
  return ck_tile::type_convert<float>(value);
}

template <class T>
__device__ __forceinline__ T downcast(float value) {
  return ck_tile::type_convert<T>(value);
}

// Two 16-bit values, packed in memory order.
template <class T>
__device__ __forceinline__ uint32_t downcast_pair(float first, float second) {
  const auto bits = [](float value) { return ck_tile::bit_cast<uint16_t>(downcast<T>(value)); };
  return bits(first) | uint32_t(bits(second)) << 16;
}

template <class T>
__device__ __forceinline__ T from_bits(uint16_t bits) {
  return ck_tile::bit_cast<T>(bits);
}

}  // namespace groupmm
