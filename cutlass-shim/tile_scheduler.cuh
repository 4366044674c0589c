// The dynamic tile scheduler of the persistent kernels. One warp of each CTA, or of each cluster,
// takes tile numbers from an atomic counter and finds their groups.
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

  static size_t workspace_bytes(const gmm_gemm&) { return sizeof(TileCounter::Counter); }

  static TileScheduler open(const Job& job, const GroupSource& groups, Tiling tiling,
                            void* workspace) {
    return {groups, tiling, TileCounter::open(job, workspace)};
  }

  static void preload() { TileCounter::preload(); }
};

// Tile numbers only grow, so its chunk of groups only moves on. A whole warp calls each method.
class SchedulerState {
 public:
  __device__ void open(const TileScheduler& scheduler) {
    chunk_.open(scheduler.groups);
    k_order_ = -1;
    has_opened_ = false;
  }

  // CTA i of `ctas` takes tile i first, so the counter numbers only the tiles after those.
  __device__ Tile first(const TileScheduler& scheduler, int cta) {
    open(scheduler);
    return locate(scheduler, cta);
  }

  // Each later tile comes from the counter, so that a slow or late CTA holds nobody up.
  __device__ Tile next(const TileScheduler& scheduler, int ctas) {
    return resolve(scheduler, ctas, fetch_index(scheduler));
  }

  // The two halves of `next`. Work between them hides the wait for the atomic.
  __device__ int64_t fetch_index(const TileScheduler& scheduler) {
    return scheduler.tile_counter.fetch_index_as_warp(has_opened_);
  }

  __device__ Tile resolve(const TileScheduler& scheduler, int ctas, int64_t index) {
    return locate(scheduler, ctas + of_lane(0, index));
  }

 private:
  __device__ Tile locate(const TileScheduler& scheduler, int64_t tile) {
    const GroupSource& groups = scheduler.groups;
    TileCoord place = chunk_.seek(groups, scheduler.tiling, tile);
    if (place.index < 0) return {-1};
    const bool is_in_last_chunk = (place.index | (kWarpSize - 1)) >= groups.groups - 1;
    if (groups.ragged_k && is_in_last_chunk) place = longest_k_first(groups, place);
    return scheduler.tiling.tile_at(place.index, place.group, place.tile);
  }

  // Groups of ragged K all have the same tiles, so they can take each other's turns. In this order,
  // no long tile starts when the other CTAs are nearly done.
  __device__ TileCoord longest_k_first(const GroupSource& groups, const TileCoord& place) {
    if (__any_sync(kAllLanes, k_order_ < 0)) k_order_ = rank_by_k();
    const bool has_tiles = chunk_.group.k > 0 || groups.writes_zero_k_tiles;
    const int due = __popc(__ballot_sync(kAllLanes, has_tiles && chunk_.index < place.index));
    return chunk_.place_in(first_lane_with(k_order_ == due), place.tile);
  }

  // Lanes with no tiles come last. It is too slow to repeat for each tile of a short K.
  __device__ int rank_by_k() const {
    const int k = chunk_.group.k;
    int rank = 0;
#pragma unroll 8
    for (int other = 0; other < kWarpSize; ++other) {
      const int theirs = of_lane(other, k);
      rank += theirs > k || (theirs == k && other < lane());
    }
    return rank;
  }

  GroupChunk chunk_;
  int k_order_;  // of this lane's group in the last chunk; negative until it is needed
  bool has_opened_;
};

// Calls `work` with the whole CTA for each tile that the CTA gets.
template <class Scheduler, class Work>
__device__ void for_each_tile(const Scheduler& scheduler, Work work) {
  using State = typename Scheduler::State;
  __shared__ State states[kWarpSize];  // not in registers, which every thread would pay for
  __shared__ Tile posted;
  for (bool first = true;; first = false) {
    if (threadIdx.x < kWarpSize) {
      State& state = states[threadIdx.x];
      const Tile found =
          first ? state.first(scheduler, blockIdx.x) : state.next(scheduler, gridDim.x);
      if (threadIdx.x == 0) posted = found;
    }
    __syncthreads();
    if (posted.group < 0) return;
    work(posted);
    __syncthreads();
  }
}

}  // namespace groupmm
