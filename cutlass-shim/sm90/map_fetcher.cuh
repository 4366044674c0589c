// A list has a tensor map for each group, in the workspace. One warp of each block stands between
// the scheduler and the other roles and fetches each tile's maps, a tile ahead of their use.
#pragma once

#include "params.cuh"
#include "pipeline.cuh"

namespace groupmm::sm90 {

__device__ inline void fetch_map(const MappedOperand& operand, int group) {
  if (!operand.list) return;
  const CUtensorMap* map = operand.list + group;
  // An earlier launch may have left another map at this address in the descriptor cache.
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
  cute::prefetch_tma_descriptor(map);
}

// Called by one thread.
__device__ inline void run_map_fetcher(const Params& params, Shared& shared) {
  int fetched = -1;
  for (Ring<kTileSlots> ring;; ring.advance()) {
    shared.tile_posted[ring.slot].wait(ring.phase);
    const int group = shared.tiles[ring.slot].group;
    // The tail has no maps of its own, and an empty sum's factors have none that is valid.
    if (group > fetched && group < params.tiles.groups.groups) {
      if (shared.tiles[ring.slot].depth > 0) {
        fetch_map(params.a, group);
        fetch_map(params.b, group);
      }
      fetch_map(params.d, group);
      fetched = group;
    }
    shared.tile_mapped[ring.slot].arrive();
    if (group < 0) return;
  }
}

}  // namespace groupmm::sm90
