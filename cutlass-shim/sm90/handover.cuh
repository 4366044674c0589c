// The consumers' epilogue for a result in the inputs' type: it rounds a tile and hands it to
// another role, a half at a time. The tensor cores wait only for the rounding and the first half.
#pragma once

#include "rounding.cuh"

namespace groupmm::sm90 {

template <class Input>
class Handover {
 public:
  __device__ Handover(const Params& params, Shared& shared, int consumer)
      : affine_(params, consumer),
        buffers_(shared.outgoing[consumer]),
        over_(shared.handed_over[consumer]),
        back_(shared.handed_back[consumer]) {}

  __device__ __forceinline__ void prepare(const Tile& tile) { affine_.read(tile); }

  // The MMA loop must not wait for the buffers.
  __device__ __forceinline__ void advance() {
    if (holds_bottom_ && __all_sync(kAllLanes, back_.test_wait(phase_))) hand_over(bottom_);
  }

  __device__ __forceinline__ void catch_up() {
    if (!holds_bottom_) return;
    back_.wait(phase_);
    hand_over(bottom_);
  }

  template <int kCount>
  __device__ __forceinline__ void take(const Tile& tile, float (&sums)[kCount]) {
    if (affine_.is_needed()) affine_.apply(sums, sums);
    back_.wait(phase_);
    HalfTile<Input> top;
    top.round(sums, 0);
    hand_over(top, 2 * kCount);
    bottom_.round(sums, kHalfRows);
    holds_bottom_ = tile.m > kHalfRows;
  }

  __device__ void store(const Tile&) const {}
  __device__ void finish() { catch_up(); }

 private:
  // Each warp has columns of its own in the buffers, so none waits for another.
  __device__ __forceinline__ void hand_over(const HalfTile<Input>& half, int rows = kHalfRows) {
    half.write(buffers_, rows);
    over_.arrive();
    phase_ ^= 1;
    holds_bottom_ = false;
  }

  Affine<Input> affine_;
  Box (&buffers_)[2];
  EmptyBarrier &over_, &back_;
  HalfTile<Input> bottom_{};  // shared memory has no room for it
  bool holds_bottom_ = false;
  int phase_ = 1;
};

// The other side of it. Calls `take` with each tile, the first row of each of its halves, and how
// many consumers have a part in those. A whole warp calls this.
template <class Take>
__device__ __forceinline__ void for_each_half(const Params& params, Shared& shared, Take take) {
  TileReader tiles(params);
  for (TileInLanes next = tiles.next(shared); next.is_work();) {
    const Tile tile = next.gathered();
    // The scheduler claims no further tile until this one is taken.
    next = tiles.next(shared);
    const int consumers = live_consumers(params, tile);
#pragma unroll 1
    for (int row = 0; consumers > 0 && row < tile.m; row += kHalfRows) {
      take(tile, row, consumers);
    }
  }
}

}  // namespace groupmm::sm90
