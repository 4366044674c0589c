// The consumers' epilogue when D has the inputs' type and a tensor map, and is not accumulated
// into. It downcasts a tile and stages it in shared memory, 128 rows at a time, for other warps to
// store. The tensor cores wait only for the downcast and the first half. A kernel that gathers has
// no registers for alpha and a bias.
#pragma once

#include "downcast.cuh"

namespace groupmm::sm90 {

// A CTA stages its part of a tile in two halves: of the rows, or if the CTAs split those, of the
// columns. This is the length that is halved.
template <Gather kGather>
__device__ inline int halved_length(const Tile& tile) {
  static_assert(kHalfRows == kCtaN);
  return kSplitsRows<kGather> ? tile.n : tile.m;
}

template <class Input, Gather kGather>
class StagedEpilogue {
 public:
  __device__ StagedEpilogue(const Params& params, SharedStorage& shared, int consumer)
      : alpha_bias_(params, consumer),
        buffers_(shared.staging[consumer]),
        full_(shared.staging_full[consumer]),
        empty_(shared.staging_empty[consumer]) {}

  __device__ __forceinline__ void prepare(const Tile& tile) {
    if constexpr (kGather == Gather::kNone) alpha_bias_.read(tile);
  }

  // Stages the second half if the buffers are free. The mainloop must not wait for them.
  __device__ __forceinline__ void advance() {
    if (holds_bottom_ && __all_sync(kAllLanes, empty_.test_wait(phase_))) stage_half(bottom_);
  }

  __device__ __forceinline__ void drain() {
    if (!holds_bottom_) return;
    empty_.wait(phase_);
    stage_half(bottom_);
  }

  template <int kCount>
  __device__ __forceinline__ void take(const Tile& tile, float (&acc)[kCount]) {
    if (kGather == Gather::kNone && alpha_bias_.is_needed()) alpha_bias_.apply(acc, acc);
    empty_.wait(phase_);
    constexpr int kRows = 2 * kCount;
    constexpr int kTop = kSplitsRows<kGather> ? kRows / 2 : kRows < kHalfRows ? kRows : kHalfRows;
    HalfTile<Input> top;
    top.downcast_from(acc, 0, kTop);
    stage_half(top, kTop);
    bottom_.downcast_from(acc, kTop, kRows);
    holds_bottom_ = halved_length<kGather>(tile) > kHalfRows;
  }

  __device__ void store(const Tile&) const {}
  __device__ void finish() { drain(); }

 private:
  // Each warp has its own columns of the buffers, so none waits for another.
  __device__ __forceinline__ void stage_half(const HalfTile<Input>& half, int rows = kHalfRows) {
    half.write(buffers_, rows);
    full_.arrive();
    phase_ ^= 1;
    holds_bottom_ = false;
  }

  AlphaBias<Input> alpha_bias_;
  Box (&buffers_)[2];
  ArrivalBarrier &full_, &empty_;
  HalfTile<Input> bottom_{};  // It waits in registers: shared memory has no room.
  bool holds_bottom_ = false;
  int phase_ = 1;
};

// The loop of the warps that read the staging buffers. For each half of each tile, it calls `take`
// with the tile, the half's first row and column, and how many consumers stage a part. A whole warp
// calls it.
template <Gather kGather, class Take>
__device__ __forceinline__ void for_each_half(const Params& params, SharedStorage& shared,
                                              Take take) {
  TileReader tiles(params);
  for (TileInLanes next = tiles.next(shared); next.is_work();) {
    const Tile tile = next.gathered();
    // The scheduler claims no further tile until every warp has read this one.
    next = tiles.next(shared);
    const int consumers = live_consumers<kGather>(params, tile);
#pragma unroll 1
    for (int at = 0; consumers > 0 && at < halved_length<kGather>(tile); at += kHalfRows) {
      kSplitsRows<kGather> ? take(tile, 0, at, consumers) : take(tile, at, cta_col(), consumers);
    }
  }
}

}  // namespace groupmm::sm90
