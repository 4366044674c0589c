// One stage of a warp's own pipeline: a k-block of the tile's columns of B, and then of its rows of
// A unless those are resident.
#pragma once

#include <cutlass/arch/memory_sm80.h>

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
  static constexpr int kRowsOfA = Config::kQuantizes ? 0 : Config::kBlockM;
  static constexpr int kScalesOfB = Config::kBlockN * kRowBytes;
  static constexpr int kScalesOfA =
      kScalesOfB + kHasScales * Config::kBlockN * sizeof(ColumnScales);
  // A cp.async is slower unless it fills whole lines of shared memory.
  static constexpr int kA =
      round_up<int>(kScalesOfA + kHasScales * kRowsOfA * kScales * sizeof(float), kLineBytes);

  __host__ __device__ static int bytes(const Params& params) {
    return kA + (Config::kQuantizes ? 0 : params.tile_rows * kRowBytes);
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

// A cp.async that writes zeros, and reads nothing, unless `is_there`.
template <int kBytes>
__device__ __forceinline__ void copy(char* to, const void* from, bool is_there) {
  using cutlass::arch::CacheOperation;
  constexpr auto kCache = kBytes == kVectorBytes ? CacheOperation::Global : CacheOperation::Always;
  cutlass::arch::cp_async_zfill<kBytes, kCache>(to, from, is_there);
}

}  // namespace groupmm::decode::stream_k
