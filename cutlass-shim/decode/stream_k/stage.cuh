// One stage of a warp's own pipeline: a k-block of the tile's columns of B, any scales, and then
// its rows of A unless the CTA shares those.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include <cute/arch/copy_sm75.hpp>

#include "params.cuh"

namespace groupmm::decode::stream_k {

// In FP8 a row has this many scales in a k-block.
constexpr int kScales = kRowBytes / GMM_BLOCK;

// Each arrives within a word, which `scale_in_word` then converts unless it is f32.
struct ColumnScales {
  float values[kScales];
  uint32_t addresses[kScales];
};

template <class Config>
struct Stage {
  static constexpr bool kHasScales = kIsFp8<typename Config::Input>;
  static constexpr int kRowsOfA = Config::kStagesA ? Config::kBlockM : 0;
  static constexpr int kScalesOfB = Config::kBlockN * kRowBytes;
  static constexpr int kScalesOfA =
      kScalesOfB + kHasScales * Config::kBlockN * sizeof(ColumnScales);
  // A cp.async is slower unless it fills whole lines of shared memory.
  static constexpr int kA =
      round_up<int>(kScalesOfA + kHasScales * kRowsOfA * kScales * sizeof(float), kLineBytes);

  __host__ __device__ static int a_offset(const Params& params) {
    return kA + (Config::kDequantizes ? params.quantized.table_bytes : 0);
  }

  __host__ __device__ static int a_row_bytes(const Params& params) {
    return Config::kDequantizes ? params.quantized.stage_k * sizeof(typename Config::Input)
                                : kRowBytes;
  }

  __host__ __device__ static int bytes(const Params& params) {
    return a_offset(params) + (Config::kStagesA ? params.tile_rows * a_row_bytes(params) : 0);
  }
};

// Where a row keeps one of its vectors, so that ldmatrix meets no bank conflict.
__device__ inline uint32_t swizzled(unsigned row, unsigned vector) {
  return row * kRowBytes + (vector ^ row % 8) * kVectorBytes;
}

// Moves a swizzled address on by some rows and bytes, which share no bit with those that it has.
__device__ inline uint32_t moved(uint32_t address, int rows, int bytes) {
  return (address ^ (bytes % kLineBytes ^ rows % 8 * kVectorBytes)) + rows * kRowBytes +
         bytes / kLineBytes * kLineBytes;
}

template <class T>
__device__ __forceinline__ T& in_shared(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// A cp.async that writes zeros, and reads nothing, unless `is_there`.
template <int kBytes>
__device__ __forceinline__ void copy(char* to, const void* from, bool is_there) {
  using cutlass::arch::CacheOperation;
  constexpr auto kCache = kBytes == kVectorBytes ? CacheOperation::Global : CacheOperation::Always;
  cutlass::arch::cp_async_zfill<kBytes, kCache>(to, from, is_there);
}

// The same for a vector of A at `k`, but it does nothing if the `row` is negative.
__device__ __forceinline__ void copy_row_of_a(uint32_t to, const char* from, int row, int k,
                                              int end_k) {
  asm volatile(
      "{ .reg .pred is_there, is_past;\n"
      "  setp.ge.s32 is_there, %2, 0; setp.ge.s32 is_past, %3, %4;\n"
      "  @is_there cp.async.cg.shared.global [%0], [%1], 16, is_past; }" ::"r"(to),
      "l"(from), "r"(row), "r"(k), "r"(end_k)
      : "memory");
}

__device__ __forceinline__ void read_fragment(uint32_t from, uint32_t (&to)[4]) {
  cute::SM75_U32x4_LDSM_N::copy(
      *static_cast<const cute::uint128_t*>(__cvta_shared_to_generic(from)), to[0], to[1], to[2],
      to[3]);
}

}  // namespace groupmm::decode::stream_k
