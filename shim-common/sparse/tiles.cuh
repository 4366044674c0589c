// From a layout to its tiles, each of which lies in one block row.
//
// A tile's `group` is its head and its `start` is its batch. If the result is sparse, its columns
// are among those of a run, whose blocks lie side by side. Otherwise its depth is a whole line.
#pragma once

#include "groupmm_shim_sparse.h"
#include "job.h"
#include "operand.cuh"

namespace groupmm::sparse {

struct Tiles {
  gmm_sparsity sparsity;
  int n, k, width;  // a tile has at most `width` columns
  bool writes_zero_k_tiles;

  // A dense result is swept in bands of so many columns, whose part of `b` stays in L2.
  static constexpr int kBandCols = 2048;

  static Tiles of(const Job& job) {
    const gmm_launch& launch = job.launch;
    return {*launch.sparsity, launch.shape.n, launch.shape.k, int(job.kernel.tile_n),
            !launch.accumulate};
  }

  __device__ int block() const { return sparsity.grid.block; }

  // The block that lies `offset` along the tile's run, or along its depth.
  __device__ gmm_entry entry(const Tile& tile, int offset) const {
    return sparsity.lines.entries[tile.first_entry + offset / block()];
  }

  __device__ int64_t per_batch() const {
    return sparsity.samples ? int64_t(*sparsity.lines.run_count) * (GMM_RUN_COLS / width)
                            : int64_t(lines()) * ceil_div(n, width);
  }

  // A tile with no columns has no work.
  __device__ Tile tile_at(int64_t index, int64_t per_batch) const {
    const int batch = index / per_batch;
    index -= batch * per_batch;
    Tile tile = sparsity.samples ? cut_run(index) : cut_line(index);
    tile.start = batch;
    if (tile.k == 0 && !writes_zero_k_tiles) tile.n = 0;
    return tile;
  }

  // The tile as `Output` needs it for column `col`, which lies in a block of its own if the result
  // is sparse.
  __device__ Tile for_output(Tile tile, int col) const {
    if (sparsity.samples && col < tile.n) {
      tile.group = entry(tile, tile.col + col).block;
      tile.row = 0;
      tile.col = (tile.col + col) % block() - col;
    }
    return tile;
  }

 private:
  __device__ int lines() const { return sparsity.grid.heads * sparsity.lines.per_head; }

  __device__ Tile begin(const gmm_run& run) const {
    Tile tile{run.line / sparsity.lines.per_head};
    tile.first_entry = run.first;
    tile.row = run.line % sparsity.lines.per_head * block();
    tile.m = block();
    return tile;
  }

  __device__ Tile cut_run(int index) const {
    const int parts = GMM_RUN_COLS / width;
    const gmm_run run = sparsity.lines.runs[index / parts];
    Tile tile = begin(run);
    tile.col = index % parts * width;
    tile.n = min(max((run.end - run.first) * block() - tile.col, 0), width);
    tile.k = k;
    return tile;
  }

  // In each band the longest lines go first, so that short ones fill the gaps at the end.
  __device__ Tile cut_line(int64_t index) const {
    const int band = index / (lines() * (kBandCols / width)) * (kBandCols / width);
    const int across = min(kBandCols / width, ceil_div(n, width) - band);
    const int in_band = index - int64_t(band) * lines();
    const gmm_run run = sparsity.lines.by_length[in_band / across];
    Tile tile = begin(run);
    tile.col = (band + in_band % across) * width;
    tile.n = min(n - tile.col, width);
    tile.k = max(run.end - run.first, 0) * block();
    return tile;
  }
};

inline Operand batched(const gmm_operand& operand, int64_t batch_stride) {
  return {operand.first, operand.group_stride, batch_stride, nullptr};
}

inline Output output_of(const gmm_launch& launch) {
  Output output{};
  output.d = batched(launch.d, launch.sparsity->d_batch_stride);
  output.alpha = launch.alpha;
  output.is_f32 = launch.output == GMM_F32;
  output.accumulate = launch.accumulate;
  return output;
}

}  // namespace groupmm::sparse
