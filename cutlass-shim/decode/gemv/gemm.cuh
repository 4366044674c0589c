// The GEMV kernels, for plain ragged rows with so little work that no pipeline pays.
//
// Such a call is two round trips to memory and little else, so each instruction shows. Each warp
// finds its own M-tile, and loads its operands straight into registers.
#pragma once

#include "../cta_map.cuh"
#include "small_k.cuh"
#include "split_k.cuh"

namespace groupmm::decode::gemv {

// A CTA's warps lie along N. If a cluster of `kSplits` CTAs shares the tile, they all split K
// instead.
template <class Input_, int kBlockN_, int kBlockK_, int kWarps_, int kCtasPerSm_, int kSplits_>
struct Config {
  using Input = Input_;
  static constexpr int kBlockM = 16, kBlockN = kBlockN_, kBlockK = kBlockK_, kWarps = kWarps_;
  static constexpr int kCtasPerSm = kCtasPerSm_, kSplits = kSplits_;
  static constexpr bool kSplitsK = kSplits > 1, kNeedsHopper = kSplitsK;
  static constexpr int kThreads = kWarps * kWarpSize, kStagesBytes = 0;
};

template <class Input>
struct Params {
  CtaMap cta_map;  // set only if the grid has a CTA for each tile
  Operands<Input> operands;
  GroupSource groups;
  unsigned m_tiles;  // an upper bound
};

// The warps may disagree on the M-tile if the caller changes the offsets while they are read. So
// that none hangs, the CTA has no barrier, and a cluster runs its protocol even without a tile.
template <class Config, bool kKMajor>
__global__ void __launch_bounds__(Config::kThreads, min_ctas_per_sm(Config::kCtasPerSm))
    gemm_kernel(GROUPMM_GRID_CONSTANT Params<typename Config::Input> params) {
  std::conditional_t<Config::kSplitsK, SplitKTiles<Config>, SmallKTiles<Config, kKMajor>> tiles;
  const GroupSource& groups = params.groups;
  const unsigned first_across = blockIdx.x / Config::kSplits;
  // Field by field: of a choice between two whole structs, nvcc 13.0 keeps only that of the group.
  const auto or_empty = [&](MTile m_tile) {
    const bool exists = m_tile.group >= 0;
    return MTile{exists ? m_tile.group : groups.groups, m_tile.start, exists ? m_tile.rows : 0,
                 exists ? m_tile.index : 0};
  };
  pdl_wait();
  pdl_launch_dependents();
  if (params.cta_map.ends) {
    const auto [mine, has_bad_ends] =
        params.cta_map.template find<Config::kBlockM, kWarpSize>(groups, lane(), blockIdx.y);
    if (!has_bad_ends) {
      const int owner = 31 - __clz(__ballot_sync(kAllLanes, mine.group >= 0));
      if (Config::kSplits == 1 && owner < 0) return;
      const auto owned = [&](int value) { return of_lane(owner, value); };
      const MTile m_tile{owned(mine.group), owned(mine.start), owned(mine.rows), owned(mine.index)};
      return tiles.compute(params.operands, or_empty(m_tile), first_across);
    }
    *groups.saw_bad_offsets = 1;
  }
  GroupChunk chunk;
  chunk.open(groups);
  for (unsigned m_tile = blockIdx.y; m_tile < params.m_tiles; m_tile += gridDim.y) {
    const MTile found = small_m::seek_m_tile<Config>(chunk, groups, m_tile);
    if (Config::kSplits == 1 && found.group < 0) return;
    for (int across = first_across; across < ceil_div(params.operands.n, Config::kBlockN);
         across += gridDim.x / Config::kSplits) {
      tiles.compute(params.operands, or_empty(found), across);
      tiles.prepare_next();
    }
  }
}

// A split-K kernel takes only column-major weights.
template <class Config>
constexpr bool is_k_major(gmm_layout weights) {
  return weights == GMM_COLUMN_MAJOR || Config::kSplitsK;
}

template <class Config>
auto kernel_for(gmm_layout weights) {
  return weights == GMM_COLUMN_MAJOR ? gemm_kernel<Config, is_k_major<Config>(GMM_COLUMN_MAJOR)>
                                     : gemm_kernel<Config, is_k_major<Config>(GMM_ROW_MAJOR)>;
}

template <class Config>
void launch(const Job& job) {
  using Input = typename Config::Input;
  const gmm_gemm& gemm = job.gemm();
  Setup setup(job);
  const Operand b = setup.operand(gemm.b, Ragged::kNone);
  const bool b_is_k_major = is_k_major<Config>(gemm.b.layout);
  Params<Input> params{};
  params.operands = {PitchLinear<const Input>::of(gemm.a.first),
                     PitchLinear<const Input>::of(b.first, b_is_k_major),
                     PitchLinear<Input>::of(gemm.d.first),
                     b.list,
                     b.group_stride,
                     int(gemm.groups),
                     gemm.shape.n,
                     gemm.shape.k,
                     gemm.epilogue.alpha};
  params.groups = setup.with_prefix_sums(small_m::as_m_tiles(setup.finish_without_tiles()),
                                         small_m::m_tiling(job));

  const CtaMap cta_map = CtaMap::plan(job, params.groups);
  const unsigned across = std::max(1, ceil_div(gemm.shape.n, Config::kBlockN));
  const unsigned m_tiles = std::max(1u, small_m::most_m_tiles(job));
  const Grid grid = grid_for<Config>(job, m_tiles, across, !cta_map.ends);
  if (grid.ctas == across * Config::kSplits && grid.grid_y == m_tiles) params.cta_map = cta_map;
  // With the map, each CTA has one tile. With a scan, one M-tile too many makes some CTA read all
  // the offsets, and flag bad ones.
  params.m_tiles = params.cta_map.ends ? m_tiles : m_tiles + 1;
  enqueue(job, kernel_for<Config>(gemm.b.layout), grid, params);
}

template <class Config>
void preload() {
  for (const gmm_layout weights : {GMM_ROW_MAJOR, GMM_COLUMN_MAJOR}) {
    groupmm::preload(kernel_for<Config>(weights));
  }
}

template <class Config>
Kernel instance(unsigned macs_per_cycle) {
  Kernel kernel = describe<Config>("gemv", macs_per_cycle);
  kernel.a.contiguous_multiple = kVector;
  if (Config::kSplitsK) kernel.b.layout = GMM_COLUMN_MAJOR;
  kernel.d = kVectorRows;
  kernel.launch = launch<Config>;
  kernel.preload = preload<Config>;
  return kernel;
}

}  // namespace groupmm::decode::gemv
