// Where a persistent kernel gets its work: a table of groups, and a counter of claimed tiles.
// The table hides the problem's form, so that a product kernel sees only tiles.
#pragma once

#include <cstdint>

namespace groupmm {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = ~0u;

// Tile heights are multiples of this, except at a group's end.
constexpr int kRowGranule = 64;

// Tiles go down a band of this many tile rows before they go across, so that those in flight
// cover a near square of the output and share their operands in L2.
constexpr int kBandRows = 8;

template <class T>
__host__ __device__ constexpr T ceil_div(T value, T step) {
  return (value + step - 1) / step;
}

// `start` is the group's place along the ragged dimension. Ragged rows have one extra group of
// zero depth, the tail, so that ordinary tiles write its zeros.
struct alignas(16) Group {
  int start, m, n, k;
};

struct Tiling {
  int rows, cols;
  // A loader may need the ragged dimension to begin on a multiple of this power of two.
  int start_alignment = 1;
};

struct alignas(16) Tile {
  int group;  // negative once the work has run out
  // The group's start, moved back by `lead` elements to align it. Ragged coordinates count from
  // there, and the first `lead` of them belong to other groups.
  int start, lead;
  int depth;
  int row, rows, col, cols;
};

struct TileSource {
  Group* groups;
  int64_t* tile_ends;           // running total of tiles
  unsigned long long* claimed;  // tiles handed out beyond each worker's first
  int count;
  bool ragged_depth;
  Tiling tiling;

  // The group as it is tiled, its lead included.
  __device__ Group aligned(const Group& group) const {
    const int length = ragged_depth ? group.k : group.m;
    const int lead = length > 0 ? group.start & (tiling.start_alignment - 1) : 0;
    return {group.start - lead, group.m + (ragged_depth ? 0 : lead), group.n,
            group.k + (ragged_depth ? lead : 0)};
  }

  __device__ int64_t tiles_in(const Group& group) const {
    return int64_t(ceil_div(aligned(group).m, tiling.rows)) * ceil_div(group.n, tiling.cols);
  }

  // Worker i of `workers` takes tile i first, and then asks here. Called by a whole warp.
  __device__ int64_t claim(int workers) const {
    int64_t index = 0;
    if (threadIdx.x % kWarpSize == 0) index = workers + atomicAdd(claimed, 1);
    return __shfl_sync(kAllLanes, index, 0);
  }

  // Called by a whole warp.
  __device__ Tile locate(int64_t index) const {
    const int owner = find_owner(index);
    if (owner < 0) return Tile{-1};
    const Group exact = groups[owner], group = aligned(exact);
    const int down = ceil_div(group.m, tiling.rows), across = ceil_div(group.n, tiling.cols);
    const int64_t local = index - (tile_ends[owner] - int64_t(down) * across);

    const int band = local / (kBandRows * across) * kBandRows;
    const int height = min(kBandRows, down - band), in_band = local - int64_t(band) * across;
    const int tile_row = band + in_band % height, col = in_band / height * tiling.cols;

    // Rows are shared evenly: a short last tile would load as much as a tall one, for less work.
    const int granules = ceil_div(group.m, kRowGranule);
    const auto row_of = [&](int i) {
      return min(group.m, (i * (granules / down) + min(i, granules % down)) * kRowGranule);
    };
    const int row = row_of(tile_row);
    return {owner,
            group.start,
            exact.start - group.start,
            group.k,
            row,
            row_of(tile_row + 1) - row,
            col,
            min(tiling.cols, group.n - col)};
  }

 private:
  // The first group whose tiles end after `index`, by a search with one probe per lane.
  __device__ int find_owner(int64_t index) const {
    const int lane = threadIdx.x % kWarpSize;
    int first = 0, span = count;
    do {
      const int step = ceil_div(span, kWarpSize);
      const int probe = first + min((lane + 1) * step, span) - 1;
      const unsigned beyond = __ballot_sync(kAllLanes, tile_ends[probe] > index);
      if (!beyond) return -1;
      const int skipped = (__ffs(beyond) - 1) * step;
      first += skipped;
      span = min(step, span - skipped);
    } while (span > 1);
    return first;
  }
};

// Calls `work` with the whole block for each tile that the block wins.
template <class Work>
__device__ void for_each_tile(const TileSource& source, Work work) {
  __shared__ Tile posted;
  for (bool first = true;; first = false) {
    if (threadIdx.x < kWarpSize) {
      const Tile found = source.locate(first ? blockIdx.x : source.claim(gridDim.x));
      if (threadIdx.x == 0) posted = found;
    }
    __syncthreads();
    if (posted.group < 0) return;
    work(posted);
    __syncthreads();
  }
}

}  // namespace groupmm
