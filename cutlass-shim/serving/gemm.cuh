// The tuned kernels for short groups and segments, on sm80 and later: their work, and their grids.
//
// A block has one tile, or one sweep of them, and the hardware evens out the blocks. Only a grid
// that had to be cut short goes on to more.
#pragma once

#include "deep_epilogue.cuh"
#include "direct/gemm.cuh"
#include "family.cuh"
#include "pipeline.cuh"
#include "slots.cuh"
#include "wide_epilogue.cuh"

namespace groupmm::serving {

using small_m::Work;

struct Params {
  Slots slots;
  small_m::Params tiles;
};

template <class Config, bool kAlongDepth>
__device__ __forceinline__ void compute(const small_m::FusedOutput& slice,
                                        const Work<typename Config::Input>& work,
                                        bool follows_shrink) {
  extern __shared__ __align__(1024) char stages[];
  const Warps<Config> grid;
  typename Warps<Config>::Sums sums;
  Pipeline<Config, kAlongDepth> pipeline(grid, stages, slice.a, work);
  if (follows_shrink) pdl_wait();
  pipeline.start();
  if constexpr (Config::kIsWide) {
    const WideEpilogue<Config, decltype(pipeline)::kDealsColumns> epilogue(grid, slice.output,
                                                                           work);
    epilogue.prefetch(0);
#pragma unroll 1
    for (int col = 0; col < work.tile.n; col += Config::kBlockN) {
      const auto olds = epilogue.read_early(col);
      epilogue.prefetch(col + Config::kBlockN);
      pipeline.multiply(col, sums);
      epilogue.store(col, sums, olds);
    }
  } else {
    const DeepEpilogue<Config> epilogue(grid, slice.output, work, stages);
    pipeline.multiply(0, sums);
    epilogue.store(sums);
  }
}

template <class Config, bool kAlongDepth>
__global__ void __launch_bounds__(Config::kThreads, blocks_with_registers(Config::kCtasPerSm))
    gemm_kernel(GROUPMM_IN_PLACE Params params) {
  using Input = typename Config::Input;
  // The next strip is sought while other warps have yet to read this one.
  __shared__ small_m::MTile posted[2];
  __shared__ small_m::Adapter<Input> adapters[2];
  const small_m::Params& tiles = params.tiles;
  const Slots& slots = params.slots;
  if (!tiles.follows_shrink) pdl_wait();
  pdl_launch_dependents();  // only now, for the sake of `follows_shrink`
  unsigned strip = blockIdx.y, across = blockIdx.x / Config::kSplits, turn = 0;
  bool has_scanned = false;
  do {
    small_m::MTile& found = posted[turn % 2];
    const small_m::NTile column(tiles, across);
    const auto adapter_of = [&](int group) {
      return small_m::adapter_of<Input>(tiles, group, column);
    };
    const auto post = [&](small_m::MTile own) {
      found = own;
      if (tiles.has_tables && own.group >= 0) adapters[turn % 2] = adapter_of(own.group);
    };
    // A whole warp votes for bad ends, so that one barrier tells them from a strip and from none.
    int votes = kWarpSize;
    if (slots.ends) {
      const auto [mine, has_bad_ends] =
          slots.sift<Config::kBlockM, Config::kThreads>(tiles.groups, threadIdx.x, strip);
      if (mine.group >= 0 && !has_bad_ends) post(mine);
      votes = sm80::uniform(__syncthreads_count(mine.group >= 0 || has_bad_ends));
    }
    if (votes > 1) {
      if (slots.ends) *tiles.groups.saw_bad_offsets = 1;
      small_m::scan_for<Config>(tiles.groups, strip, !has_scanned, post);
      has_scanned = true;
      __syncthreads();
      if (found.group < 0) {
        if constexpr (Config::kSplits == 1) break;
        votes = 0;
      }
    }
    bool is_idle = true;
    if (votes > 0) {
      const auto adapter = tiles.has_tables ? adapters[turn % 2] : adapter_of(found.group);
      const auto work = small_m::look_up<Config>(tiles, found, column, adapter);
      is_idle = work.tile.n <= 0;
      if (!is_idle) {
        compute<Config, kAlongDepth>(tiles.outputs[column.output], work, tiles.follows_shrink);
      }
    }
    if constexpr (Config::kSplits > 1) {
      if (is_idle) DeepEpilogue<Config>::stand_by();
    }
    across += gridDim.x / Config::kSplits;
    if (across >= tiles.tiles_across) {
      across = blockIdx.x / Config::kSplits;
      strip += gridDim.y;
    }
    ++turn;
  } while (strip < tiles.m_tiles);
  // Later kernels take the end of this one for the end of the shrink too.
  if (blockIdx.x == 0 && blockIdx.y == 0) pdl_wait();
}

// Enough tiles to outweigh a block's start, as long as the blocks still fill the chip.
template <class Config>
int tiles_per_sweep(const Job& job) {
  constexpr int kSteps = 6, kMostTiles = 4;
  int64_t tiles = 0;
  int steps = 1;
  for (const gmm_launch* slice = &job.launch; slice; slice = slice->next_slice) {
    tiles += int64_t(small_m::most_m_tiles(job)) * ceil_div(slice->shape.n, Config::kBlockN);
    steps = std::max(steps, ceil_div(slice->shape.k, Config::kBlockK));
  }
  const int most = Config::kIsWide ? std::min(ceil_div(kSteps, steps), kMostTiles) : 1;
  return std::clamp<int64_t>(tiles / job.resident_ctas(Config::kCtasPerSm), 1, most);
}

template <class Config>
void launch(const Job& job) {
  // All slices' weights have one layout, but for empty ones, which count as row-major.
  auto kernel = gemm_kernel<Config, false>;
  for (const gmm_launch* slice = &job.launch; slice; slice = slice->next_slice) {
    if (slice->b.layout == GMM_COLUMN_MAJOR) kernel = gemm_kernel<Config, true>;
  }
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             Config::kStagesBytes),
        "reserving shared memory");
  const int tile_cols = Config::kBlockN * tiles_per_sweep<Config>(job);
  small_m::for_each_launch(job, tile_cols, [&](small_m::Params tiles) {
    const Slots slots = Slots::plan(job, tiles.groups);
    if (slots.ends) tiles.m_tiles = std::max(1u, small_m::most_m_tiles(job));
    tiles.goes_down_first = tiles.tiles() * Config::kSplits > job.resident_ctas(Config::kCtasPerSm);
    const bool scans = tiles.groups.ragged_rows && !slots.ends;
    enqueue(job, kernel, grid_for<Config>(job, tiles.m_tiles, tiles.tiles_across, scans),
            Params{slots, tiles});
  });
}

template <class Config>
void preload() {
  groupmm::preload(gemm_kernel<Config, true>);
  groupmm::preload(gemm_kernel<Config, false>);
  small_m::preload_grouping();
}

}  // namespace groupmm::serving

namespace groupmm {

template <class Input, Reach kReach, int... kSizes>
void ServingGemm<Input, kReach, kSizes...>::launch(const Job& job) {
  serving::launch<ServingGemm>(job);
}

template <class Input, Reach kReach, int... kSizes>
void ServingGemm<Input, kReach, kSizes...>::preload() {
  serving::preload<ServingGemm>();
}

// The file that includes this one says which rows are its own.
#include "kernels.def"

}  // namespace groupmm
