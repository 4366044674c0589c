// Where a persistent block-sparse kernel gets its work.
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
    __device__ Tile first(const TileScheduler& source, int worker) {
      per_batch_ = source.tiles.per_batch();
      has_opened_ = false;
      plan_tail(source, gridDim.x);
      return find(source, gridDim.x, worker);
    }

    __device__ Tile next(const TileScheduler& source, int workers) {
      return find(source, workers, fetch_index(source, workers));
    }

   private:
    // If the last round of tiles would leave most workers idle, each of them is cut into parts.
    __device__ void plan_tail(const TileScheduler& source, int workers) {
      const int64_t tiles = per_batch_ * source.tiles.sparsity.batches;
      const int tail = tiles % workers;
      width_ = source.tiles.width;
      while (width_ > source.least_width && 2 * tail * parts(source) <= workers) width_ /= 2;
      whole_ = tiles - tail;
      count_ = whole_ + tail * parts(source);
    }

    __device__ int parts(const TileScheduler& source) const { return source.tiles.width / width_; }

    __device__ int64_t fetch_index(const TileScheduler& source, int workers) {
      return workers + of_lane(0, source.tile_counter.fetch_index_as_warp(has_opened_));
    }

    __device__ Tile find(const TileScheduler& source, int workers, int64_t index) {
      for (; index < count_; index = fetch_index(source, workers)) {
        const int in_tail = max(index - whole_, int64_t(0)), part = in_tail % parts(source);
        Tile tile = source.tiles.tile_at(index - in_tail + in_tail / parts(source), per_batch_);
        if (index >= whole_) {
          tile.col += part * width_;
          tile.n = min(tile.n - part * width_, width_);
        }
        if (__any_sync(kAllLanes, tile.n > 0)) return tile;
      }
      return {-1};
    }

    int64_t per_batch_, whole_, count_;  // the last two count tiles that are not cut, and all
    int width_;                          // of a part
    bool has_opened_;
  };
};

}  // namespace groupmm::sparse
