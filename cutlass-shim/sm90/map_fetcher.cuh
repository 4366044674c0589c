// A list has a tensor map for each group, in the workspace. The scheduler's warp in each block
// fetches a tile's maps before the other roles see that tile, which is well ahead of their use.
#pragma once

#include "params.cuh"
#include "pipeline.cuh"

namespace groupmm::sm90 {

class MapFetcher {
 public:
  // Called by the whole warp for each posted tile. Returns false when the work has run out.
  __device__ bool pass_on(const Params& params, Shared& shared, Ring<kTileSlots> ring) {
    shared.tile_posted[ring.slot].wait(ring.phase);
    const int group = shared.tiles[ring.slot].group, depth = shared.tiles[ring.slot].k;
    __syncwarp();
    if (lane() == 0) {
      // The tail has no maps of its own, and an empty sum's factors have none that is valid.
      if (group >= 0 && group != last_group_ && group < params.tiles.groups.groups) {
        if (depth > 0) {
          fetch(params.a, group);
          fetch(params.b, group);
        }
        fetch(params.d, group);
      }
      shared.tile_mapped[ring.slot].arrive();
    }
    last_group_ = group;
    return group >= 0;
  }

 private:
  __device__ static void fetch(const MappedOperand& operand, int group) {
    if (!operand.list) return;
    const CUtensorMap* map = operand.list + group;
    // An earlier launch may have left another map at this address in the descriptor cache.
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
    cute::prefetch_tma_descriptor(map);
  }

  int last_group_ = -1;
};

}  // namespace groupmm::sm90
