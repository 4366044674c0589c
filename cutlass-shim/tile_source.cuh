// Where a persistent kernel gets its work. One warp of each worker walks the groups, and is the
// only reader of the caller's offsets, so nothing after it can be led outside a tensor.
#pragma once

#include <cuda/std/functional>

#include "groupmm_shim.h"
#include "tickets.cuh"
#include "tile.cuh"

namespace groupmm {

// Ragged rows have one extra group of zero depth, the tail, so that ordinary tiles write its zeros.
struct TileSource {
  gmm_shape shape;
  const gmm_shape* shapes;  // a list's, in the workspace
  gmm_offsets offsets;      // on the device, one way or another
  unsigned* saw_bad_offsets;
  int groups;
  bool ragged_rows, ragged_depth, writes_tail, writes_empty_sums;
  Tiling tiling;
  Tickets tickets;
};

// Lane i gets the combination of lanes 0 to i.
template <class T, class Combine>
__device__ T scan_warp(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T other = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value = combine(value, other);
  }
  return value;
}

// One lane's part of a window of 32 groups. Tile numbers only grow, so the window only moves on.
// All of its methods are called by a whole warp.
class TileCursor {
 public:
  // Worker i of `workers` takes tile i first.
  __device__ Tile first(const TileSource& source, int worker) {
    index_ = lane() - kWarpSize;
    ahead_ = read_offset(source, lane());
    claimed_end_ = tiles_end_ = end_ = 0;
    has_opened_ = false;
    return locate(source, worker);
  }

  // After a tile, it draws a ticket for another, so that a slow or late worker holds nobody up.
  __device__ Tile next(const TileSource& source, int workers) {
    int64_t ticket = 0;
    if (lane() == 0) {
      if (!has_opened_) source.tickets.open();
      ticket = source.tickets.draw();
    }
    has_opened_ = true;
    ticket = __shfl_sync(kAllLanes, ticket, 0);
    const Tile tile = locate(source, workers + ticket);
    // Every tile is followed by one draw, and the window now knows how many there are.
    const int64_t tiles = of_last_lane(tiles_end_);
    if (tile.group < 0 && lane() == 0 && ticket == tiles - 1) source.tickets.close();
    return tile;
  }

 private:
  template <class T>
  __device__ static T of_last_lane(T value) {
    return __shfl_sync(kAllLanes, value, kWarpSize - 1);
  }

  __device__ static int64_t read_offset(const TileSource& source, int group) {
    const gmm_offsets& offsets = source.offsets;
    if (!offsets.data || group >= source.groups) return 0;
    const int64_t at = group * offsets.stride;
    return offsets.is_64_bit ? static_cast<const int64_t*>(offsets.data)[at]
                             : static_cast<const int32_t*>(offsets.data)[at];
  }

  // Places this lane's group and returns its length. Ends are a running maximum up to `total`.
  __device__ int cut_ragged(const TileSource& source, int total) {
    // Far outside any tensor, yet so that 2^20 of them cannot overflow a sum.
    constexpr int64_t kBound = int64_t(1) << 42;
    int64_t claimed = max(-kBound, min(ahead_, kBound));
    ahead_ = read_offset(source, index_ + kWarpSize);
    if (source.offsets.are_sizes) {
      claimed = of_last_lane(claimed_end_) + scan_warp(claimed, cuda::std::plus{});
    }
    claimed_end_ = claimed;

    const bool given = index_ < source.groups;
    const int earlier = of_last_lane(end_);
    const int clamped = given ? max(int64_t(earlier), min(claimed, int64_t(total))) : total;
    end_ = scan_warp(clamped, [](int a, int b) { return max(a, b); });
    if (given && end_ != claimed) *source.saw_bad_offsets = 1;

    const int previous = __shfl_up_sync(kAllLanes, end_, 1);
    const int start = lane() == 0 ? earlier : previous;
    group_.lead = end_ > start ? start & (source.tiling.start_alignment - 1) : 0;
    group_.start = start - group_.lead;
    return end_ - group_.start;
  }

  __device__ void advance(const TileSource& source) {
    index_ += kWarpSize;
    const bool given = index_ < source.groups;
    const gmm_shape shape = source.shapes && given ? source.shapes[index_] : source.shape;
    group_ = {0, 0, shape.m, shape.n, shape.k};
    if (source.ragged_rows || source.ragged_depth) {
      const int length = cut_ragged(source, source.ragged_rows ? shape.m : shape.k);
      group_.m = source.ragged_rows ? length : shape.m;
      group_.k = source.ragged_rows ? shape.k : length;
    }
    if (!given) group_.k = 0;
    const bool written = given ? group_.k > 0 || source.writes_empty_sums : source.writes_tail;
    const int64_t tiles = written ? source.tiling.count(group_) : 0;
    tiles_end_ = of_last_lane(tiles_end_) + scan_warp(tiles, cuda::std::plus{});
  }

  __device__ Tile locate(const TileSource& source, int64_t tile) {
    unsigned beyond;
    while (!(beyond = __ballot_sync(kAllLanes, tiles_end_ > tile))) {
      if (of_last_lane(index_) + 1 >= source.groups + source.writes_tail) return Tile{-1};
      advance(source);
    }
    const auto owner = [&](auto value) { return __shfl_sync(kAllLanes, value, __ffs(beyond) - 1); };
    const Group group{owner(group_.start), owner(group_.lead), owner(group_.m), owner(group_.n),
                      owner(group_.k)};
    const int64_t tiles_start = owner(tiles_end_) - source.tiling.count(group);
    return source.tiling.cut(owner(index_), group, tile - tiles_start);
  }

  int index_;  // of this lane's group
  Group group_;
  // Running totals up to and with this lane's group.
  int end_;
  int64_t claimed_end_, tiles_end_;
  int64_t ahead_;  // the next window's offset, read early to hide the wait
  bool has_opened_;
};

// Calls `work` with the whole block for each tile that the block wins.
template <class Work>
__device__ void for_each_tile(const TileSource& source, Work work) {
  __shared__ TileCursor cursors[kWarpSize];  // not in registers, which every thread would pay for
  __shared__ Tile posted;
  for (bool first = true;; first = false) {
    if (threadIdx.x < kWarpSize) {
      TileCursor& cursor = cursors[threadIdx.x];
      const Tile found = first ? cursor.first(source, blockIdx.x) : cursor.next(source, gridDim.x);
      if (threadIdx.x == 0) posted = found;
    }
    __syncthreads();
    if (posted.group < 0) return;
    work(posted);
    __syncthreads();
  }
}

}  // namespace groupmm
