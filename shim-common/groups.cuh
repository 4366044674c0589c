// Reads a launch's groups, a warp-wide chunk of them at a time. Bad offsets are clamped here, so no
// later code can be led outside a tensor.
#pragma once

#include "groupmm_shim.h"
#include "tile.cuh"
#include "warp.cuh"

namespace groupmm {

// The prefix sums of all the groups before a chunk: of the sizes that the caller gave, of the tile
// counts, and of the clamped sizes.
struct PrefixSum {
  int64_t claimed_end, tiles_end;
  int end;
};

// How many chunks there are, with room for the tail.
__host__ __device__ constexpr int chunk_count(int groups) { return groups / kWarpSize + 1; }

// Ragged rows have one extra group with K = 0, the tail: the rows past the last offset. Ordinary
// tiles then write its zeros.
struct GroupSource {
  gmm_shape shape;
  const gmm_shape* shapes;  // a list's, in the workspace
  gmm_offsets offsets;      // on the device, one way or another
  unsigned* saw_bad_offsets;
  const PrefixSum* prefix_sums;  // for each chunk, if there are many
  int groups;
  bool ragged_rows, ragged_k, writes_tail, writes_zero_k_tiles;
  const int* starts;  // see `Job`
};

// Of offsets, or of a `gmm_table`.
template <class Table>
__device__ int64_t integer_at(const Table& table, int index) {
  const int64_t at = index * table.stride;
  return table.is_64_bit ? static_cast<const int64_t*>(table.data)[at]
                         : static_cast<const int32_t*>(table.data)[at];
}

__device__ inline int64_t clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

// The bound is far outside any tensor, yet 2^20 such sizes cannot overflow their sum.
__device__ inline int64_t bounded_offset(int64_t offset) {
  constexpr int64_t kBound = int64_t(1) << 42;
  return clamp(offset, -kBound, kBound);
}

template <class T>
__device__ T of_last_lane(T value) {
  return of_lane(kWarpSize - 1, value);
}

// Lane i gets the combination of lanes 0 to i.
template <class T, class Combine>
__device__ T scan_warp(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T other = of_earlier_lane(distance, value);
    if (lane() >= distance) value = combine(value, other);
  }
  return value;
}

// A tile, as its group and its number within that.
struct TileCoord {
  int index;  // negative once the tiles have run out
  Group group;
  int64_t tile;
};

// One lane's part of a chunk, which has a group for each lane. A whole warp calls each method.
class GroupChunk {
 public:
  int index;  // of this lane's group
  Group group;
  int64_t tiles_end;  // how many tiles there are up to and with that group

  // Places it just before a chunk: by default, the first.
  __device__ void open(const GroupSource& source, int chunk = 0, PrefixSum passed = {}) {
    index = (chunk - 1) * kWarpSize + lane();
    ahead_ = read_offset(source, index + kWarpSize);
    claimed_end_ = passed.claimed_end;
    tiles_end = passed.tiles_end;
    end_ = passed.end;
  }

  // The prefix sums before the next chunk.
  __device__ PrefixSum passed() const {
    return {of_last_lane(claimed_end_), of_last_lane(tiles_end), of_last_lane(end_)};
  }

  __device__ void advance(const GroupSource& source, const Tiling& tiling) {
    index += kWarpSize;
    const bool given = index < source.groups;
    const gmm_shape shape = source.shapes && given ? source.shapes[index] : source.shape;
    group = {0, 0, shape.m, shape.n, shape.k};
    if (source.ragged_rows || source.ragged_k) {
      const int length = clamp_ragged(source, tiling, source.ragged_rows ? shape.m : shape.k);
      group.m = source.ragged_rows ? length : shape.m;
      group.k = source.ragged_rows ? shape.k : length;
    }
    if (!given) group.k = 0;
    const bool written = given ? group.k > 0 || source.writes_zero_k_tiles : source.writes_tail;
    tiles_end = running_sum(tiles_end, written ? tiling.count(group) : 0);
  }

  // Moves on to the group of `tile`, which is no earlier than the last one sought.
  __device__ TileCoord seek(const GroupSource& source, const Tiling& tiling, int64_t tile) {
    int owner;
    while ((owner = first_lane_with(tiles_end > tile)) < 0) {
      const int next = of_last_lane(index) + 1;
      if (next >= source.groups + source.writes_tail) return {-1};
      if (source.prefix_sums) {
        const int chunk = chunk_of(source, tile, next / kWarpSize);
        open(source, chunk, source.prefix_sums[chunk]);
      }
      advance(source, tiling);
    }
    TileCoord place = place_in(owner, tile);
    place.tile -= of_lane(owner, tiles_end) - tiling.count(place.group);
    // A prefix sum can lie past the tile only if the caller has since changed the offsets.
    if (place.tile < 0) place.index = -1;
    return place;
  }

  // A tile of the group that lane `owner` has.
  __device__ TileCoord place_in(int owner, int64_t tile) const {
    const auto owned = [&](int value) { return of_lane(owner, value); };
    return {owned(index),
            {owned(group.start), owned(group.align_skip), owned(group.m), owned(group.n),
             owned(group.k)},
            tile};
  }

 private:
  // The last chunk that begins no later than `tile`, as `chunk` does. The lanes probe at strides
  // that grow until one overshoots, and then shrink.
  __device__ static int chunk_of(const GroupSource& source, int64_t tile, int chunk) {
#pragma unroll 1
    for (int stride = 1; stride > 0;) {
      const int probe = chunk + (lane() + 1) * stride;
      const int overshot = first_lane_with(probe >= chunk_count(source.groups) ||
                                           source.prefix_sums[probe].tiles_end > tile);
      chunk += (overshot < 0 ? kWarpSize : overshot) * stride;
      stride = overshot < 0 ? stride * kWarpSize : stride / kWarpSize;
    }
    return chunk;
  }

  // Carries on from the last chunk's total.
  __device__ static int64_t running_sum(int64_t earlier, int64_t term) {
    return of_last_lane(earlier) + scan_warp(term, [](int64_t a, int64_t b) { return a + b; });
  }

  __device__ static int64_t read_offset(const GroupSource& source, int group) {
    return source.offsets.data && group < source.groups ? integer_at(source.offsets, group) : 0;
  }

  // Places this lane's group and returns its length. Ends are a running maximum up to `total`.
  __device__ int clamp_ragged(const GroupSource& source, const Tiling& tiling, int total) {
    int64_t unclamped = bounded_offset(ahead_);
    ahead_ = read_offset(source, index + kWarpSize);
    if (source.offsets.are_sizes) unclamped = running_sum(claimed_end_, unclamped);
    claimed_end_ = unclamped;

    const bool given = index < source.groups;
    const int earlier = of_last_lane(end_);
    const int clamped = given ? clamp(unclamped, earlier, total) : total;
    end_ = scan_warp(clamped, [](int a, int b) { return max(a, b); });
    if (given && end_ != unclamped) *source.saw_bad_offsets = 1;

    const int previous = of_earlier_lane(1, end_);
    int start = lane() == 0 ? earlier : previous;
    if (source.starts && given) start = min(max(start, source.starts[index]), end_);
    group.align_skip = end_ > start ? start & (tiling.start_alignment - 1) : 0;
    group.start = start - group.align_skip;
    return end_ - group.start;
  }

  // Running totals up to and with this lane's group.
  int end_;
  int64_t claimed_end_;
  int64_t ahead_;  // the next chunk's offset, read early to hide the wait
};

}  // namespace groupmm
