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

using short_groups::Work;

struct Params {
  Slots slots;
  short_groups::Params tiles;
};

template <class Row, bool kAlongDepth>
__device__ __forceinline__ void compute(const short_groups::Slice& slice,
                                        const Work<typename Row::Input>& work,
                                        bool follows_shrink) {
  extern __shared__ __align__(1024) char stages[];
  const Warps<Row> grid;
  typename Warps<Row>::Sums sums;
  Pipeline<Row, kAlongDepth> pipeline(grid, stages, slice.a, work);
  if (follows_shrink) await_previous_kernel();
  pipeline.start();
  if constexpr (Row::kIsWide) {
    const WideEpilogue<Row, decltype(pipeline)::kDealsColumns> epilogue(grid, slice.output, work);
    epilogue.prefetch(0);
#pragma unroll 1
    for (int col = 0; col < work.tile.cols; col += Row::kCols) {
      const auto olds = epilogue.read_early(col);
      epilogue.prefetch(col + Row::kCols);
      pipeline.multiply(col, sums);
      epilogue.store(col, sums, olds);
    }
  } else {
    const DeepEpilogue<Row> epilogue(grid, slice.output, work, stages);
    pipeline.multiply(0, sums);
    epilogue.store(sums);
  }
}

template <class Row, bool kAlongDepth>
__global__ void __launch_bounds__(Row::kThreads, blocks_with_registers(Row::kBlocksPerSm))
    gemm_kernel(GROUPMM_IN_PLACE Params params) {
  using Input = typename Row::Input;
  // The next strip is sought while other warps have yet to read this one.
  __shared__ short_groups::Strip posted[2];
  __shared__ short_groups::Adapter<Input> adapters[2];
  const short_groups::Params& tiles = params.tiles;
  const Slots& slots = params.slots;
  if (!tiles.follows_shrink) await_previous_kernel();
  admit_next_kernel();  // only now, for the sake of `follows_shrink`
  unsigned strip = blockIdx.y, across = blockIdx.x / Row::kSplits, turn = 0;
  bool has_scanned = false;
  do {
    short_groups::Strip& found = posted[turn % 2];
    const short_groups::Column column(tiles, across);
    const auto adapter_of = [&](int group) {
      return short_groups::adapter_of<Input>(tiles, group, column);
    };
    const auto post = [&](short_groups::Strip own) {
      found = own;
      if (tiles.has_tables && own.group >= 0) adapters[turn % 2] = adapter_of(own.group);
    };
    // A whole warp votes for bad ends, so that one barrier tells them from a strip and from none.
    int votes = kWarpSize;
    if (slots.ends) {
      const auto [mine, has_bad_ends] =
          slots.sift<Row::kRows, Row::kThreads>(tiles.groups, threadIdx.x, strip);
      if (mine.group >= 0 && !has_bad_ends) post(mine);
      votes = sm80::uniform(__syncthreads_count(mine.group >= 0 || has_bad_ends));
    }
    if (votes > 1) {
      if (slots.ends) *tiles.groups.saw_bad_offsets = 1;
      short_groups::scan_for<Row>(tiles.groups, strip, !has_scanned, post);
      has_scanned = true;
      __syncthreads();
      if (found.group < 0) {
        if constexpr (Row::kSplits == 1) break;
        votes = 0;
      }
    }
    bool is_idle = true;
    if (votes > 0) {
      const auto adapter = tiles.has_tables ? adapters[turn % 2] : adapter_of(found.group);
      const auto work = short_groups::look_up<Row>(tiles, found, column, adapter);
      is_idle = work.tile.cols <= 0;
      if (!is_idle) {
        compute<Row, kAlongDepth>(tiles.slices[column.slice], work, tiles.follows_shrink);
      }
    }
    if constexpr (Row::kSplits > 1) {
      if (is_idle) DeepEpilogue<Row>::stand_by();
    }
    across += gridDim.x / Row::kSplits;
    if (across >= tiles.tiles_across) {
      across = blockIdx.x / Row::kSplits;
      strip += gridDim.y;
    }
    ++turn;
  } while (strip < tiles.strips);
  // Later kernels take the end of this one for the end of the shrink too.
  if (blockIdx.x == 0 && blockIdx.y == 0) await_previous_kernel();
}

// Enough tiles to outweigh a block's start, as long as the blocks still fill the chip.
template <class Row>
int tiles_per_sweep(const Job& job) {
  constexpr int kSteps = 6, kMostTiles = 4;
  int64_t tiles = 0;
  int steps = 1;
  for (const gmm_launch* slice = &job.launch; slice; slice = slice->next_slice) {
    tiles += int64_t(short_groups::most_strips(job)) * ceil_div(slice->shape.n, Row::kCols);
    steps = std::max(steps, ceil_div(slice->shape.k, Row::kDepth));
  }
  const int most = Row::kIsWide ? std::min(ceil_div(kSteps, steps), kMostTiles) : 1;
  return std::clamp<int64_t>(tiles / job.resident_blocks(Row::kBlocksPerSm), 1, most);
}

template <class Row>
void launch(const Job& job) {
  // All slices' weights have one layout, but for empty ones, which count as row-major.
  auto kernel = gemm_kernel<Row, false>;
  for (const gmm_launch* slice = &job.launch; slice; slice = slice->next_slice) {
    if (slice->b.layout == GMM_COLUMN_MAJOR) kernel = gemm_kernel<Row, true>;
  }
  check(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, Row::kStagesBytes),
      "reserving shared memory");
  const int tile_cols = Row::kCols * tiles_per_sweep<Row>(job);
  short_groups::for_each_launch(job, tile_cols, [&](short_groups::Params tiles) {
    const Slots slots = Slots::plan(job, tiles.groups);
    if (slots.ends) tiles.strips = std::max(1u, short_groups::most_strips(job));
    tiles.goes_down_first = tiles.tiles() * Row::kSplits > job.resident_blocks(Row::kBlocksPerSm);
    const bool scans = tiles.groups.ragged_rows && !slots.ends;
    enqueue(job, kernel, grid_for<Row>(job, tiles.strips, tiles.tiles_across, scans),
            Params{slots, tiles});
  });
}

template <class Row>
void preload() {
  groupmm::preload(gemm_kernel<Row, true>);
  groupmm::preload(gemm_kernel<Row, false>);
  short_groups::preload_grouping();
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
