// A tile of one group's output. A GEMM kernel works on tiles, and never reads the offsets.
#pragma once

#include <cstdint>

#include "runtime.h"

namespace groupmm {

template <class T>
__host__ __device__ constexpr T ceil_div(T value, T multiple) {
  return (value + multiple - 1) / multiple;
}

template <class T>
__host__ __device__ constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

struct alignas(16) Tile {
  int group;  // negative once the work has run out
  // The group's start, moved back by `align_skip` elements to align it. Ragged coordinates count
  // from there, and the first `align_skip` of them belong to other groups.
  int start;
  union {
    int align_skip;
    int first_entry;  // takes its place in a block-sparse GEMM: see sparse/tiles.cuh
  };
  int k;
  int row, m, col, n;  // it has `m` rows from `row`, and `n` columns from `col`
};

// `start` is the group's place along the ragged dimension, and `align_skip` is as in `Tile`.
struct Group {
  int start, align_skip, m, n, k;
};

struct Tiling {
  int tile_m, tile_n;
  // A tile's M is a multiple of this, except at a group's end. It divides `tile_m`, or half of it
  // if any tiles are halved.
  int m_multiple;
  // Vector or TMA loads may need the ragged dimension to begin on a multiple of this power of two.
  int start_alignment = 1;
  // Groups that start here or later have tiles of half the rows, so that CTAs finish together.
  int half_tiles_from = INT32_MAX;

  // The rasterisation: tiles go down a raster group of this many M-tiles before they go across, so
  // that those in flight cover a near square of the output and share their operands in L2.
  static constexpr int kRasterGroupM = 8;

  __device__ int tiles_m(const Group& group) const {
    return ceil_div(group.m, tile_m >> (group.start >= half_tiles_from));
  }

  __device__ int64_t count(const Group& group) const {
    return int64_t(tiles_m(group)) * ceil_div(group.n, tile_n);
  }

  __device__ Tile tile_at(int group_index, const Group& group, int64_t index) const {
    const int down = tiles_m(group), across = ceil_div(group.n, tile_n);
    const int top = index / (kRasterGroupM * across) * kRasterGroupM;
    const int height = min(kRasterGroupM, down - top),
              in_raster_group = index - int64_t(top) * across;
    const int tile_row = top + in_raster_group % height, col = in_raster_group / height * tile_n;

    // Rows are shared evenly. A short last tile would load as much as a tall one for less work,
    // and tiles of unequal speed drift apart until L2 no longer holds what they share.
    const int units = ceil_div(group.m, m_multiple);
    const auto row_of = [&](int i) {
      return min(group.m, (i * (units / down) + min(i, units % down)) * m_multiple);
    };
    const int row = row_of(tile_row), end = row_of(tile_row + 1);
    return {group_index, group.start, {group.align_skip},        group.k, row,
            end - row,   col,         min(tile_n, group.n - col)};
  }
};

}  // namespace groupmm
