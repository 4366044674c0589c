// A list has a tensor map for each group, in the workspace. Each CTA's scheduler warp acquires and
// prefetches a tile's maps before the other warps see that tile, which is well ahead of their use.
#pragma once

#include "params.cuh"
#include "pipeline.cuh"

namespace groupmm::sm90 {

class MapPrefetcher {
 public:
  // The whole warp calls it for each scheduled tile. Returns false when the work has run out.
  __device__ bool prefetch_and_signal(const Params& params, SharedStorage& shared,
                                      PipelineState<kTileStages> pipe) {
    shared.tile_full[pipe.index].wait(pipe.phase);
    const int group = shared.tiles[pipe.index].group, k = shared.tiles[pipe.index].k;
    __syncwarp();
    if (lane() == 0) {
      // The tail has no maps of its own, and with K = 0 those of A and B are not valid.
      if (group >= 0 && group != last_group_ && group < params.tiles.groups.groups) {
        if (k > 0) {
          fetch(params.a, group);
          fetch(params.b, group);
        }
        fetch(params.d, group);
      }
      shared.maps_ready[pipe.index].arrive();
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
