// A CTA's share of the tiles. They are neighbours, so that it seldom changes M-tile. One SM cannot
// load much more than its share of the memory's speed, so all shares should take equally long.
#pragma once

#include "pipeline.cuh"

namespace groupmm::decode::a_stationary {

// Two CTAs work out each boundary, and must agree, so no step here may be fused with another. It
// never falls as `cta` grows.
__device__ __forceinline__ int first_tile_of(int cta, const Arguments& arguments,
                                             const OffsetScheduler& scheduler) {
  using Before = OffsetScheduler::Before;
  const Costs& costs = arguments.costs;
  const int ctas = arguments.params.ctas, across = arguments.params.tiles_across;
  const auto cost = [&](const Before& passed) {
    return __fmaf_rn(passed.m_tiles, costs.of_m_tile, __fmul_rn(passed.mmas, costs.of_mma));
  };
  const int groups = arguments.scheduler.groups.groups;
  const float own = __fmul_rn(cost(scheduler.before(groups)), __fmul_rn(cta, __frcp_rn(ctas)));
  const int group = scheduler.first_group_with([&](const Before& end) { return cost(end) > own; });
  if (cta == ctas || group < 0) return scheduler.m_tiles() * across;
  const Before start = scheduler.before(group), end = scheduler.before(group + 1);
  const float loaded = __fadd_rn(cost(start), costs.of_a);
  const float part = __saturatef(__fdividef(__fsub_rn(own, loaded), __fsub_rn(cost(end), loaded)));
  const int tiles = (end.m_tiles - start.m_tiles) * across;
  return start.m_tiles * across + min(tiles, __float2int_rn(__fmul_rn(part, tiles)));
}

// Whole warps use it.
class Share {
 public:
  __device__ __forceinline__ Share(const Arguments& arguments, const OffsetScheduler& scheduler)
      : params_(arguments.params),
        scheduler_(scheduler),
        first_(sm80::uniform(first_tile_of(blockIdx.x, arguments, scheduler))),
        end_(sm80::uniform(first_tile_of(blockIdx.x + 1, arguments, scheduler))) {}

  // Calls `visit` with each M-tile, the index of the CTA's first tile in it, and how many it has.
  template <class Visit>
  __device__ __forceinline__ void for_each_m_tile(Visit visit) const {
    int first, index = params_.tiles_across.divmod(first, first_);
#pragma unroll 1
    for (int left = params_.columns.pairs > 0 ? end_ - first_ : 0; left > 0; ++index, first = 0) {
      const int count = min(left, params_.tiles_across - first);
      left -= count;
      visit(scheduler_.m_tile(index), first, count);
    }
  }

 private:
  const Params& params_;
  const OffsetScheduler& scheduler_;
  const int first_, end_;
};

}  // namespace groupmm::decode::a_stationary
