// The kernels for plain ragged rows with so little work that they need no stages.
//
// Such a call is two waits for memory and little else, so each instruction shows. A warp finds its
// slot itself and multiplies in registers.
#pragma once

#include "../slots.cuh"
#include "deep.cuh"
#include "wide.cuh"

namespace groupmm::serving::direct {

template <class Input>
struct Params {
  Slots slots;  // set only if the grid has a block for each tile
  Product<Input> product;
  GroupSource groups;
  unsigned strips;  // no fewer than there are
};

// The warps may disagree on a strip, if the caller changes the offsets while they are read. So that
// none waits in vain, the block has no barrier, and a cluster takes its turn even without a strip.
template <class Config, bool kAlongDepth>
__global__ void __launch_bounds__(Config::kThreads, blocks_with_registers(Config::kCtasPerSm))
    gemm_kernel(GROUPMM_IN_PLACE Params<typename Config::Input> params) {
  std::conditional_t<Config::kIsWide, WideTiles<Config, kAlongDepth>, DeepTiles<Config>> tiles;
  const GroupSource& groups = params.groups;
  const unsigned first_across = blockIdx.x / Config::kSplits;
  // Field by field: of a choice between two whole strips, nvcc 13.0 keeps only that of the group.
  const auto or_empty = [&](MTile strip) {
    const bool exists = strip.group >= 0;
    return MTile{exists ? strip.group : groups.groups, strip.start, exists ? strip.rows : 0,
                 exists ? strip.index : 0};
  };
  pdl_wait();
  pdl_launch_dependents();
  if (params.slots.ends) {
    const auto [mine, has_bad_ends] =
        params.slots.template sift<Config::kBlockM, kWarpSize>(groups, lane(), blockIdx.y);
    if (!has_bad_ends) {
      const int owner = 31 - __clz(__ballot_sync(kAllLanes, mine.group >= 0));
      if (Config::kSplits == 1 && owner < 0) return;
      const auto owned = [&](int value) { return of_lane(owner, value); };
      const MTile strip{owned(mine.group), owned(mine.start), owned(mine.rows), owned(mine.index)};
      return tiles.compute(params.product, or_empty(strip), first_across);
    }
    *groups.saw_bad_offsets = 1;
  }
  GroupChunk window;
  window.open(groups);
  for (unsigned strip = blockIdx.y; strip < params.m_tiles; strip += gridDim.y) {
    const MTile found = small_m::seek_m_tile<Config>(window, groups, strip);
    if (Config::kSplits == 1 && found.group < 0) return;
    for (int across = first_across; across < ceil_div(params.product.n, Config::kBlockN);
         across += gridDim.x / Config::kSplits) {
      tiles.compute(params.product, or_empty(found), across);
      tiles.make_ready_again();
    }
  }
}

// A deep kernel takes only column-major weights.
template <class Config>
constexpr bool is_along_depth(gmm_layout weights) {
  return weights == GMM_COLUMN_MAJOR || !Config::kIsWide;
}

template <class Config>
auto kernel_for(gmm_layout weights) {
  return weights == GMM_COLUMN_MAJOR ? gemm_kernel<Config, is_along_depth<Config>(GMM_COLUMN_MAJOR)>
                                     : gemm_kernel<Config, is_along_depth<Config>(GMM_ROW_MAJOR)>;
}

}  // namespace groupmm::serving::direct

namespace groupmm {

template <class Input, Reach kReach, int... kSizes>
void DirectGemm<Input, kReach, kSizes...>::launch(const Job& job) {
  using namespace serving;
  const gmm_launch& launch = job.launch;
  Setup setup(job);
  const Operand b = setup.operand(launch.b, Ragged::kNone);
  const bool along_depth = direct::is_along_depth<DirectGemm>(launch.b.layout);
  direct::Params<Input> params{};
  params.product = {direct::Lines<const Input>::of(launch.a.first),
                    direct::Lines<const Input>::of(b.first, along_depth),
                    direct::Lines<Input>::of(launch.d.first),
                    b.list,
                    b.group_stride,
                    int(launch.groups),
                    launch.shape.n,
                    launch.shape.k,
                    launch.alpha};
  params.groups = setup.with_prefix_sums(small_m::as_m_tiles(setup.finish_without_tiles()),
                                         small_m::m_tiling(job));

  const Slots slots = Slots::plan(job, params.groups);
  const unsigned across = std::max(1, ceil_div(launch.shape.n, kBlockN));
  const unsigned strips = std::max(1u, small_m::most_m_tiles(job));
  const Grid grid = grid_for<DirectGemm>(job, strips, across, !slots.ends);
  if (grid.ctas == across * kSplits && grid.ctas_down == strips) params.slots = slots;
  // With slots, each block takes one turn. Without, one too many makes some block read all offsets.
  params.m_tiles = params.slots.ends ? strips : strips + 1;
  enqueue(job, direct::kernel_for<DirectGemm>(launch.b.layout), grid, params);
}

template <class Input, Reach kReach, int... kSizes>
void DirectGemm<Input, kReach, kSizes...>::preload() {
  for (const gmm_layout weights : {GMM_ROW_MAJOR, GMM_COLUMN_MAJOR}) {
    groupmm::preload(serving::direct::kernel_for<DirectGemm>(weights));
  }
}

}  // namespace groupmm
