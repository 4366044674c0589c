// The consumers' epilogue when D has the inputs' type and a tensor map, and is not accumulated
// into. It downcasts a tile and stages it in shared memory, 128 rows at a time, for other warps to
// store. The tensor cores wait only for the downcast and the first half.
#pragma once

#include "downcast.cuh"

namespace groupmm::sm90 {

template <class Input>
class StagedEpilogue {
 public:
  __device__ StagedEpilogue(const Params& params, SharedStorage& shared, int consumer)
      : alpha_bias_(params, consumer),
        buffers_(shared.staging[consumer]),
        full_(shared.staging_full[consumer]),
        empty_(shared.staging_empty[consumer]) {}

  __device__ __forceinline__ void prepare(const Tile& tile) { alpha_bias_.read(tile); }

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
    if (alpha_bias_.is_needed()) alpha_bias_.apply(acc, acc);
    empty_.wait(phase_);
    HalfTile<Input> top;
    top.downcast_from(acc, 0);
    stage_half(top, 2 * kCount);
    bottom_.downcast_from(acc, kHalfRows);
    holds_bottom_ = tile.m > kHalfRows;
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
// with the tile, the half's first row, and how many consumers stage a part. A whole warp calls it.
template <class Take>
__device__ __forceinline__ void for_each_half(const Params& params, SharedStorage& shared,
                                              Take take) {
  TileReader tiles(params);
  for (TileInLanes next = tiles.next(shared); next.is_work();) {
    const Tile tile = next.gathered();
    // The scheduler claims no further tile until every warp has read this one.
    next = tiles.next(shared);
    const int consumers = live_consumers(params, tile);
#pragma unroll 1
    for (int row = 0; consumers > 0 && row < tile.m; row += kHalfRows) {
      take(tile, row, consumers);
    }
  }
}

}  // namespace groupmm::sm90
