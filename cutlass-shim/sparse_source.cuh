// Where a persistent block-sparse kernel gets its work.
#pragma once

#include "sparse/tiles.cuh"
#include "tickets.cuh"

namespace groupmm::sparse {

struct Source {
  Tiles tiles;
  Tickets tickets;
  int least_width;  // of a tile that is worth having

  static Source open(const Job& job, int least_width) {
    return {Tiles::of(job), Tickets::open(job, job.launch.workspace), least_width};
  }

  // As `TileCursor`.
  class Cursor {
   public:
    __device__ Tile first(const Source& source, int worker) {
      per_batch_ = source.tiles.per_batch();
      has_opened_ = false;
      plan_tail(source, gridDim.x);
      return find(source, gridDim.x, worker);
    }

    __device__ Tile next(const Source& source, int workers) {
      return find(source, workers, draw(source, workers));
    }

   private:
    // If the last round of tiles would leave most workers idle, each of them is cut into parts.
    __device__ void plan_tail(const Source& source, int workers) {
      const int64_t tiles = per_batch_ * source.tiles.sparsity.batches;
      const int tail = tiles % workers;
      width_ = source.tiles.width;
      while (width_ > source.least_width && 2 * tail * parts(source) <= workers) width_ /= 2;
      whole_ = tiles - tail;
      count_ = whole_ + tail * parts(source);
    }

    __device__ int parts(const Source& source) const { return source.tiles.width / width_; }

    __device__ int64_t draw(const Source& source, int workers) {
      return workers + of_lane(0, source.tickets.draw_as_warp(has_opened_));
    }

    __device__ Tile find(const Source& source, int workers, int64_t index) {
      for (; index < count_; index = draw(source, workers)) {
        const int in_tail = max(index - whole_, int64_t(0)), part = in_tail % parts(source);
        Tile tile = source.tiles.cut(index - in_tail + in_tail / parts(source), per_batch_);
        if (index >= whole_) {
          tile.col += part * width_;
          tile.cols = min(tile.cols - part * width_, width_);
        }
        if (__any_sync(kAllLanes, tile.cols > 0)) return tile;
      }
      return {-1};
    }

    int64_t per_batch_, whole_, count_;  // the last two count tiles that are not cut, and all
    int width_;                          // of a part
    bool has_opened_;
  };
};

}  // namespace groupmm::sparse
