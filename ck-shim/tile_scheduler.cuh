// Where a persistent kernel gets its work: a table of the groups, which a small kernel builds from
// the offsets just before it. Blocks take tiles in turn, and none ever waits for another.
#pragma once

#include "groups.cuh"
#include "job.h"

namespace groupmm {

struct alignas(32) GroupRow {
  int64_t tiles_start, tiles_end;  // how many tiles there are before this group, and with it
  int start, m, n, k;
};

struct TileScheduler {
  const GroupRow* table;  // a row for each group, and then one for the tail
  int tail;
  Tiling tiling;

  static size_t scratch_bytes(const gmm_launch& launch) {
    return (size_t(launch.groups) + 1) * sizeof(GroupRow);
  }

  // Queues the kernel that builds the table.
  static TileScheduler open(const Job& job, const GroupSource& groups, Tiling tiling,
                            void* scratch);
  static void preload();
};

// Calls `work` with the whole block for each of its tiles, which `cut` makes as `Tiling::tile_at`
// does.
template <class Cut, class Work>
__device__ __forceinline__ void for_each_tile(const TileScheduler& source, Cut cut, Work work) {
  // Reading it as constant memory keeps a tile's description in scalar registers.
  const auto table = (const __attribute__((address_space(4))) GroupRow*)source.table;
  const int64_t tiles = table[source.tail].tiles_end;
  int index = 0;
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    // Tile numbers only grow, so the search begins at the last tile's group.
    for (int last = table[index].tiles_end > tile ? index : source.tail; index < last;) {
      const int middle = (index + last) / 2;
      if (table[middle].tiles_end > tile) {
        last = middle;
      } else {
        index = middle + 1;
      }
    }
    const auto& row = table[index];
    // Rows leave gaps only if the caller changed the offsets while the table was being built.
    if (tile < row.tiles_start) continue;
    const Group group{row.start, 0, row.m, row.n, row.k};
    work(cut(index, group, tile - row.tiles_start));
    // The next tile's first writes to LDS must not overtake this one's last reads.
    __syncthreads();
  }
}

template <class Work>
__device__ __forceinline__ void for_each_tile(const TileScheduler& source, Work work) {
  const auto cut = [&](int index, const Group& group, int64_t tile) {
    return source.tiling.tile_at(index, group, tile);
  };
  for_each_tile(source, cut, work);
}

}  // namespace groupmm
