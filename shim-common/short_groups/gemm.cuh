// The kernel for groups of a few rows, and for segments: its loop over tiles, and its arguments.
//
// Its time goes to reading weights, which no two warps share. So they need no shared memory, and
// many small blocks keep loads in flight. Each finds its tile itself, with no earlier launch.
#pragma once

#include <algorithm>

#include "epilogue.cuh"
#include "families.cuh"
#include "product.cuh"
#include "setup.cuh"

namespace groupmm::short_groups {

constexpr int kMostSlices = 4;
// A grid has up to this many times the blocks that fit the chip, so that the hardware evens out
// their work. More would only spend longer on reading the offsets.
constexpr int kWaves = 4;

struct Params {
  GroupSource groups;  // whose n counts columns of tiles
  Adapters adapters;
  const int* order;
  int split_bits;  // two to this power warps share the depth
  bool writes_zeros;
  Slice slices[kMostSlices];
};

// A tile, with all that was looked up for it. It lies in shared memory to spare the registers.
template <class Input>
struct Work {
  Tile tile;  // its columns are all that are written, which may be none
  Rows rows;
  int slice, summed_cols;
  Matrix<const Input> weights;
  float scale;
};

template <class Row>
__device__ Work<typename Row::Input> look_up(const Params& params, const TilePlace& place) {
  using Input = typename Row::Input;
  const GroupSource& groups = params.groups;
  // The tiles of a column follow each other, so that they find their weights in the cache.
  const int down = ceil_div(place.group.m, Row::kRows), across = place.tile / down;
  const int row = (place.tile - int64_t(across) * down) * Row::kRows;
  // Were it a choice between two fields, clang would keep `place` in scratch memory.
  const int group_start = place.group.start, index = place.index;
  const int start = groups.ragged_rows ? group_start : index;
  const Rows rows{params.order, start + row, min(Row::kRows, place.group.m - row)};

  int which = 0;
  while (across >= params.slices[which].tiles_end) ++which;
  const Slice& slice = params.slices[which];
  const int width = Row::kCols * Row::kWarps >> params.split_bits;
  const int col = (across - (which > 0 ? params.slices[which - 1].tiles_end : 0)) * width;

  const Adapter<Input> adapter =
      place.index < groups.groups
          ? params.adapters.of<Input>(place.index, slice, groups.saw_bad_offsets)
          : Adapter<Input>{};
  const auto within = [&](int cols) { return max(0, min(width, cols - col)); };
  const int summed_cols = adapter.depth > 0 ? within(adapter.cols) : 0;
  const int cols = params.writes_zeros        ? within(slice.n)
                   : groups.writes_empty_sums ? within(adapter.cols)
                                              : summed_cols;
  return {{place.index, 0, 0, adapter.depth, 0, rows.count, col, cols},
          rows,
          which,
          summed_cols,
          adapter.weights.from(0, col),
          slice.output.alpha * adapter.scale};
}

template <class Row, class Input>
__device__ __forceinline__ void multiply(const Params& params, const Work<Input>& work,
                                         PartialSums<Row>& partial) {
  const unsigned thread = opaque(threadIdx.x), warp = thread / kWarpSize;
  const int first_col = (warp >> params.split_bits) * Row::kCols, splits = 1 << params.split_bits;
  if (first_col >= work.summed_cols) return;
  const gmm_matrix& a = params.slices[work.slice].a;
  WarpProduct<Row> product(Mma{thread % kWarpSize},
                           {static_cast<const Input*>(a.data), a.row_stride, a.col_stride},
                           work.rows, work.weights.from(0, first_col),
                           min(Row::kCols, work.summed_cols - first_col), work.tile.depth);
  product.multiply(warp & (splits - 1), splits);
  product.for_each_sum([&](int row, int col, float sum) {
    if (row < work.rows.count) partial[warp][row][col] = sum;
  });
}

template <class Row>
__global__ void __launch_bounds__(kWarpSize* Row::kWarps,
                                  occupancy_bound(Row::kWarps, Row::kBlocksPerSm))
    gemm_kernel(GROUPMM_IN_PLACE Params params) {
  alignas(16) __shared__ PartialSums<Row> partial;
  __shared__ GroupWindow windows[kWarpSize];
  // The next tile is looked up while other warps still store this one.
  __shared__ Work<typename Row::Input> works[2];
  const bool looks_up = threadIdx.x < kWarpSize;
  admit_next_kernel();
  await_previous_kernel();
  if (looks_up) windows[lane()].open(params.groups);
  int slot = 0;
  for (int64_t tile = blockIdx.x;; tile += gridDim.x, slot ^= 1) {
    auto& work = works[slot];
    if (looks_up) {
      const TilePlace place = windows[lane()].seek(params.groups, {Row::kRows, 1, 1}, tile);
      if (lane() == 0 && place.index < 0) work.tile.group = -1;
      if (lane() == 0 && place.index >= 0) work = look_up<Row>(params, place);
    }
    __syncthreads();
    if (work.tile.group < 0) return;
    if (work.tile.cols == 0) continue;
    multiply<Row>(params, work, partial);
    __syncthreads();
    const Output& output = params.slices[work.slice].output;
    Epilogue<Row>{output,     work.tile, work.rows, work.summed_cols, params.split_bits,
                  work.scale, partial}
        .store();
  }
}

// It follows from the depth alone, so a row's bits do not depend on the other rows.
template <class Row>
int split_bits_for(const gmm_launch& launch) {
  int depth = 0, bits = 0;
  for (const gmm_launch* slice = &launch; slice; slice = slice->next_slice) {
    depth = std::max(depth, slice->shape.k);
  }
  while (1 << bits < Row::kWarps && depth >= 4 * WarpProduct<Row>::kRoundDepth << bits) ++bits;
  return bits;
}

// Everything but the slices. It queues the set-up launches, and the one that groups rows.
inline Params finish_setup(const Job& job, Setup& setup) {
  const gmm_launch& launch = job.launch;
  const gmm_segments plain{launch.groups}, &segments = launch.segments ? *launch.segments : plain;
  const size_t ids = segments.has_ids_per_row ? launch.shape.m : launch.groups;
  Params params{};
  params.adapters = {{setup.table(segments.ids, ids), int(segments.adapters)},
                     setup.table(segments.ranks, segments.adapters),
                     setup.table(segments.scales, segments.adapters),
                     segments.rank_limits_depth != 0};
  GroupSource& groups = params.groups = setup.finish_without_tiles();
  params.writes_zeros = groups.writes_tail;
  groups.shape.k = 1;  // each slice has its own
  if (segments.grouping) {
    if (!segments.is_grouped) group_rows(job, params.adapters.ids, groups.saw_bad_offsets);
    groups.offsets = {segments.grouping, 1, true};
    params.adapters.ids.table = {};
    params.order = segments.grouping + segments.adapters + 1;
  } else if (segments.has_ids_per_row) {
    groups.ragged_rows = groups.writes_tail = false;
    groups.shape.m = 1;
  }
  return params;
}

}  // namespace groupmm::short_groups

namespace groupmm {

template <class Input, int kRows, int kCols, int kSteps, int kWarps, int kBlocksPerSm>
void ShortGroups<Input, kRows, kCols, kSteps, kWarps, kBlocksPerSm>::launch(const Job& job) {
  using namespace short_groups;
  const gmm_launch& launch = job.launch;
  Setup setup(job);
  std::vector<Slice> slices;
  for (const gmm_launch* given = &launch; given; given = given->next_slice) {
    Output output = setup.output(false);
    output.d = setup.operand(given->d, Ragged::kNone);
    const size_t adapters = launch.segments ? launch.segments->adapters : 0;
    slices.push_back({given->a.first, setup.operand(given->b, Ragged::kNone),
                      setup.table(given->addresses, adapters), output, given->shape.n,
                      given->shape.k});
  }
  Params params = finish_setup(job, setup);
  params.split_bits = split_bits_for<ShortGroups>(launch);

  // Only a group's last tile is not full, and the tail is one more group.
  const int64_t rows = launch.shape.m, most_down = std::min(rows, launch.groups + 1 + rows / kRows);
  for (size_t first = 0; first < slices.size(); first += kMostSlices) {
    int& across = params.groups.shape.n = 0;
    for (size_t i = first; i < std::min(slices.size(), first + kMostSlices); ++i) {
      slices[i].tiles_end = across += ceil_div(slices[i].n, kCols * kWarps >> params.split_bits);
      params.slices[i - first] = slices[i];
    }
    const int64_t most_blocks = job.resident_blocks(kBlocksPerSm * kWaves);
    const unsigned blocks = std::clamp<int64_t>(most_down * across, 1, most_blocks);
    enqueue(job, gemm_kernel<ShortGroups>, {blocks, kWarps * kWarpSize}, params);
  }
}

template <class Input, int kRows, int kCols, int kSteps, int kWarps, int kBlocksPerSm>
void ShortGroups<Input, kRows, kCols, kSteps, kWarps, kBlocksPerSm>::preload() {
  groupmm::preload(short_groups::gemm_kernel<ShortGroups>);
  short_groups::preload_grouping();
}

}  // namespace groupmm
