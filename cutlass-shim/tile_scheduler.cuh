// Where a persistent kernel gets its work: one warp of each worker walks the groups.
#pragma once

#include "groups.cuh"
#include "job.h"
#include "tile_counter.cuh"

namespace groupmm {

class SchedulerState;

struct TileScheduler {
  using State = SchedulerState;

  GroupSource groups;
  Tiling tiling;
  TileCounter tile_counter;

  static size_t scratch_bytes(const gmm_launch&) { return sizeof(TileCounter::Counter); }

  static TileScheduler open(const Job& job, const GroupSource& groups, Tiling tiling,
                            void* scratch) {
    return {groups, tiling, TileCounter::open(job, scratch)};
  }

  static void preload() { TileCounter::preload(); }
};

// Tile numbers only grow, so its window of groups only moves on. A whole warp calls each method.
class SchedulerState {
 public:
  __device__ void open(const TileScheduler& source) {
    chunk_.open(source.groups);
    turn_ = -1;
    has_opened_ = false;
  }

  // Worker i of `workers` takes tile i first, which is as if it had ticket i - `workers`.
  __device__ Tile first(const TileScheduler& source, int worker) {
    open(source);
    return locate(source, worker);
  }

  // After a tile, it draws a ticket for another, so that a slow or late worker holds nobody up.
  __device__ Tile next(const TileScheduler& source, int workers) {
    return resolve(source, workers, fetch_index(source));
  }

  // The two halves of `next`. Work between them hides the wait for the ticket.
  __device__ int64_t fetch_index(const TileScheduler& source) {
    return source.tile_counter.fetch_index_as_warp(has_opened_);
  }

  __device__ Tile resolve(const TileScheduler& source, int workers, int64_t ticket) {
    return locate(source, workers + of_lane(0, ticket));
  }

 private:
  __device__ Tile locate(const TileScheduler& source, int64_t tile) {
    const GroupSource& groups = source.groups;
    TilePlace place = chunk_.seek(groups, source.tiling, tile);
    if (place.index < 0) return {-1};
    const bool is_in_last_window = (place.index | (kWarpSize - 1)) >= groups.groups - 1;
    if (groups.ragged_k && is_in_last_window) place = deepest_first(groups, place);
    return source.tiling.tile_at(place.index, place.group, place.tile);
  }

  // Groups of ragged depth all have the same tiles, so they can take each other's turns. In this
  // order, no long tile starts when the other workers are nearly done.
  __device__ TilePlace deepest_first(const GroupSource& groups, const TilePlace& place) {
    if (__any_sync(kAllLanes, turn_ < 0)) turn_ = rank_by_depth();
    const bool has_tiles = chunk_.group.k > 0 || groups.writes_zero_k_tiles;
    const int due = __popc(__ballot_sync(kAllLanes, has_tiles && chunk_.index < place.index));
    return chunk_.place_in(first_lane_with(turn_ == due), place.tile);
  }

  // Lanes with no tiles come last. It is too slow to repeat for each shallow tile.
  __device__ int rank_by_depth() const {
    const int depth = chunk_.group.k;
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < kWarpSize; ++other) {
      const int theirs = of_lane(other, depth);
      rank += theirs > depth || (theirs == depth && other < lane());
    }
    return rank;
  }

  GroupChunk chunk_;
  int turn_;  // of this lane's group in the last window; negative until it is needed
  bool has_opened_;
};

// Calls `work` with the whole block for each tile that the block wins.
template <class Source, class Work>
__device__ void for_each_tile(const Source& source, Work work) {
  using State = typename Source::State;
  __shared__ State cursors[kWarpSize];  // not in registers, which every thread would pay for
  __shared__ Tile posted;
  for (bool first = true;; first = false) {
    if (threadIdx.x < kWarpSize) {
      State& cursor = cursors[threadIdx.x];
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
