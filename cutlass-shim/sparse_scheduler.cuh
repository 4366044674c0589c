// The tile scheduler of the persistent block-sparse kernels.
#pragma once

#include "sparse/tiles.cuh"
#include "tile_counter.cuh"

namespace groupmm::sparse {

struct TileScheduler {
  Tiles tiles;
  TileCounter tile_counter;
  int least_width;  // of a tile that is worth having

  static TileScheduler open(const Job& job, int least_width) {
    return {Tiles::of(job), TileCounter::open(job, job.launch.workspace), least_width};
  }

  // As `SchedulerState`.
  class State {
   public:
    __device__ Tile first(const TileScheduler& scheduler, int cta) {
      per_batch_ = scheduler.tiles.per_batch();
      has_opened_ = false;
      plan_tail(scheduler, gridDim.x);
      return find(scheduler, gridDim.x, cta);
    }

    __device__ Tile next(const TileScheduler& scheduler, int ctas) {
      return find(scheduler, ctas, fetch_index(scheduler, ctas));
    }

   private:
    // If the last wave of tiles would leave most CTAs idle, each of its tiles is divided along N.
    __device__ void plan_tail(const TileScheduler& scheduler, int ctas) {
      const int64_t tiles = per_batch_ * scheduler.tiles.sparsity.batches;
      const int tail = tiles % ctas;
      width_ = scheduler.tiles.width;
      while (width_ > scheduler.least_width && 2 * tail * parts(scheduler) <= ctas) width_ /= 2;
      whole_ = tiles - tail;
      count_ = whole_ + tail * parts(scheduler);
    }

    __device__ int parts(const TileScheduler& scheduler) const {
      return scheduler.tiles.width / width_;
    }

    __device__ int64_t fetch_index(const TileScheduler& scheduler, int ctas) {
      return ctas + of_lane(0, scheduler.tile_counter.fetch_index_as_warp(has_opened_));
    }

    __device__ Tile find(const TileScheduler& scheduler, int ctas, int64_t index) {
      for (; index < count_; index = fetch_index(scheduler, ctas)) {
        const int in_tail = max(index - whole_, int64_t(0)), part = in_tail % parts(scheduler);
        Tile tile =
            scheduler.tiles.tile_at(index - in_tail + in_tail / parts(scheduler), per_batch_);
        if (index >= whole_) {
          tile.col += part * width_;
          tile.n = min(tile.n - part * width_, width_);
        }
        if (__any_sync(kAllLanes, tile.n > 0)) return tile;
      }
      return {-1};
    }

    int64_t per_batch_, whole_, count_;  // the last two count tiles that are not divided, and all
    int width_;                          // of a part
    bool has_opened_;
  };
};

}  // namespace groupmm::sparse
