// The tile scheduler of the persistent kernels. A small kernel first builds a table of the groups
// from the offsets. Tiles then go to CTAs round-robin, so no CTA ever waits for another.
#pragma once

#include "groups.cuh"
#include "job.h"

namespace groupmm {

struct alignas(32) GroupEntry {
  int64_t tiles_start, tiles_end;  // the range of this group's tile numbers
  int start, m, n, k;
};

struct TileScheduler {
  const GroupEntry* table;  // an entry for each group, and then one for the tail
  int tail;
  Tiling tiling;

  static size_t workspace_bytes(const gmm_gemm& gemm) {
    return (size_t(gemm.groups) + 1) * sizeof(GroupEntry);
  }

  // Queues the kernel that builds the table.
  static TileScheduler open(const Job& job, const GroupSource& groups, Tiling tiling,
                            void* workspace);
  static void preload();
};

// All threads of the CTA call `work` for each of its tiles. `tile_at` is like `Tiling::tile_at`.
template <class TileAt, class Work>
__device__ __forceinline__ void for_each_tile(const TileScheduler& scheduler, TileAt tile_at,
                                              Work work) {
  // Reading it as constant memory keeps a tile's description in scalar registers.
  const auto table = (const __attribute__((address_space(4))) GroupEntry*)scheduler.table;
  const int64_t tiles = table[scheduler.tail].tiles_end;
  int index = 0;
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    // Tile numbers only grow, so the search begins at the previous tile's group.
    for (int last = table[index].tiles_end > tile ? index : scheduler.tail; index < last;) {
      const int middle = (index + last) / 2;
      if (table[middle].tiles_end > tile) {
        last = middle;
      } else {
        index = middle + 1;
      }
    }
    const auto& entry = table[index];
    // Entries leave gaps only if the caller changed the offsets while the table was being built.
    if (tile < entry.tiles_start) continue;
    const Group group{entry.start, 0, entry.m, entry.n, entry.k};
    work(tile_at(index, group, tile - entry.tiles_start));
    // The next tile's first writes to LDS must not overtake this one's last reads.
    __syncthreads();
  }
}

template <class Work>
__device__ __forceinline__ void for_each_tile(const TileScheduler& scheduler, Work work) {
  const auto tile_at = [&](int index, const Group& group, int64_t tile) {
    return scheduler.tiling.tile_at(index, group, tile);
  };
  for_each_tile(scheduler, tile_at, work);
}

}  // namespace groupmm
