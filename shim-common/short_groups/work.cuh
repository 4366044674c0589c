// What the kernels for short groups share: their arguments, and how a block finds its work.
//
// Each block looks its tiles up itself, so no launch comes first.
#pragma once

#include <algorithm>

#include "flags.cuh"
#include "segments.cuh"
#include "setup.cuh"

namespace groupmm::short_groups {

constexpr int kMostSlices = 4;

struct Params {
  GroupSource groups;                  // as strips; unless it has ragged rows, each row is a group
  unsigned strips, tiles_across;       // no fewer than there are
  unsigned slice_starts[kMostSlices];  // among the tiles across
  int tile_cols;
  bool writes_zeros, has_tables;
  bool goes_down_first;  // so that a group's tiles find their weights in the cache
  bool follows_shrink;   // so all that it reads but `a` was written before that kernel began
  const int* order;
  Slice slices[kMostSlices];
  Adapters adapters;

  int64_t tiles() const { return int64_t(strips) * tiles_across; }
};

// A tile's place among the rows: a group, and which of its strips.
struct alignas(16) Strip {
  int group;  // negative once the strips have run out
  int start, rows, index;
};

// A tile's place among the columns: a slice, and which of its tiles across.
struct Column {
  unsigned slice = 0, index;

  __device__ Column(const Params& params, unsigned across) : index(across) {
#pragma unroll
    for (int i = 1; i < kMostSlices; ++i) {
      if (across < params.slice_starts[i]) continue;
      slice = i;
      index = across - params.slice_starts[i];
    }
  }
};

// A tile, with all that was looked up for it.
template <class Input>
struct Work {
  Tile tile;  // its columns are all that are written, which may be none
  Rows rows;
  Matrix<const Input> weights;
  int summed_cols;
  float scale;
  bool reads_weights_alone;  // as far as it can tell
};

// The caller may change its tables meanwhile, so only one thread of a block may read them.
template <class Input>
__device__ __forceinline__ Adapter<Input> adapter_of(const Params& params, int group,
                                                     Column column) {
  const Slice& slice = params.slices[column.slice];
  const gmm_matrix& b = slice.b.first;
  Adapter<Input> adapter{{static_cast<const Input*>(b.data) + group * slice.b.group_stride,
                          b.row_stride, b.col_stride},
                         slice.n,
                         slice.k,
                         1};
  if (group == params.groups.groups) {
    adapter.cols = adapter.depth = 0;
  } else if (params.has_tables) {
    adapter = params.adapters.of<Input>(group, slice);
  }
  return adapter;
}

template <class Row, class Input>
__device__ __forceinline__ Work<Input> look_up(const Params& params, Strip strip, Column column,
                                               const Adapter<Input>& adapter) {
  const GroupSource& groups = params.groups;
  const Slice& slice = params.slices[column.slice];
  if (params.goes_down_first && strip.rows > Row::kRows) {
    const unsigned strips = ceil_div<unsigned>(strip.rows, Row::kRows);
    const uint64_t tile = uint64_t(unsigned(strip.index)) * slice.tiles_across + column.index;
    column.index = tile / strips;
    strip.index = unsigned(tile) - column.index * strips;
  }
  const int row = strip.index * Row::kRows, col = column.index * params.tile_cols;
  const Rows rows{params.order, strip.start + row, min(Row::kRows, strip.rows - row)};
  const auto within = [&](int cols) { return max(0, min(params.tile_cols, cols - col)); };
  const int summed_cols = adapter.depth > 0 ? within(adapter.cols) : 0;
  const int cols = params.writes_zeros        ? within(slice.n)
                   : groups.writes_empty_sums ? within(adapter.cols)
                                              : summed_cols;
  return {{strip.group, 0, 0, adapter.depth, 0, rows.count, col, cols},
          rows,
          adapter.weights.from(0, col),
          summed_cols,
          slice.output.alpha * adapter.scale,
          groups.ragged_rows && strip.rows <= Row::kRows};
}

// A whole warp calls it. The strip is no earlier than the window's last.
template <class Row>
__device__ __forceinline__ Strip seek_strip(GroupWindow& window, const GroupSource& groups,
                                            unsigned index) {
  const TilePlace place = window.seek(groups, {Row::kRows, 1, 1}, index);
  return {place.index, place.group.start, place.group.m, int(place.tile)};
}

// The first warp finds a strip, which is no earlier than its last, and one thread then calls
// `post`.
template <class Row, class Post>
__device__ __forceinline__ void scan_for(const GroupSource& groups, unsigned index, bool is_first,
                                         Post post) {
  __shared__ GroupWindow windows[kWarpSize];
  if (threadIdx.x >= kWarpSize) return;
  Strip strip{index < groups.groups ? int(index) : -1, int(index), 1};
  if (groups.ragged_rows) {
    if (is_first) windows[lane()].open(groups);
    strip = seek_strip<Row>(windows[lane()], groups, index);
  }
  if (lane() == 0) post(strip);
}

// Only a group's last strip is not full, and the tail is one more group.
inline unsigned most_strips(const Job& job) {
  const unsigned rows = job.launch.shape.m;
  return std::min(rows, job.launch.groups + 1 + rows / job.kernel.tile_m);
}

// Its groups become one column wide, so that its tiles are strips of rows.
inline GroupSource as_strips(GroupSource groups) {
  groups.shape.n = groups.shape.k = 1;
  return groups;
}

inline Tiling strips_of(const Job& job) { return {int(job.kernel.tile_m), 1, 1}; }

// Everything but the slices. It queues the set-up launches, and the one that groups rows.
inline Params finish_setup(const Job& job, Setup& setup) {
  const gmm_launch& launch = job.launch;
  const gmm_segments plain{launch.groups}, &segments = launch.segments ? *launch.segments : plain;
  const size_t ids = segments.has_ids_per_row ? launch.shape.m : launch.groups;
  Params params{};
  params.adapters = {{setup.table(segments.ids, ids), int(segments.adapters),
                      launch.segments ? bad_adapters_flag() : nullptr},
                     setup.table(segments.ranks, segments.adapters),
                     setup.table(segments.scales, segments.adapters),
                     segments.rank_limits_depth != 0};
  GroupSource& groups = params.groups = as_strips(setup.finish_without_tiles());
  params.writes_zeros = groups.writes_tail;
  const bool has_set_up = Setup::workspace_bytes(launch) > TileSource::scratch_bytes(launch);
  params.follows_shrink = segments.is_grouped && !has_set_up;
  params.has_tables = launch.segments || launch.b.list;
  params.goes_down_first = true;
  // With one too many, some block reads all the offsets and flags bad ones.
  params.strips = most_strips(job) + 1;
  if (segments.grouping) {
    if (!segments.is_grouped) group_rows(job, params.adapters.ids);
    groups.offsets = {segments.grouping, 1, true};
    params.adapters.ids.table = {};
    params.order = segments.grouping + segments.adapters + 1;
  } else if (segments.has_ids_per_row) {
    groups.ragged_rows = false;
  }
  if (groups.ragged_rows) groups = setup.with_milestones(groups, strips_of(job));
  return params;
}

// Calls `enqueue` with the arguments of each product launch that the job needs.
template <class Enqueue>
void for_each_launch(const Job& job, int tile_cols, Enqueue enqueue) {
  const gmm_launch& launch = job.launch;
  Setup setup(job);
  std::vector<Slice> slices;
  for (const gmm_launch* given = &launch; given; given = given->next_slice) {
    Output output = setup.output(false);
    output.d = setup.operand(given->d, Ragged::kNone);
    const size_t adapters = launch.segments ? launch.segments->adapters : 0;
    slices.push_back({given->a.first, setup.operand(given->b, Ragged::kNone),
                      setup.table(given->addresses, adapters), output, given->shape.n,
                      given->shape.k, unsigned(std::max(1, ceil_div(given->shape.n, tile_cols)))});
  }
  Params params = finish_setup(job, setup);
  params.tile_cols = tile_cols;
  for (size_t first = 0; first < slices.size(); first += kMostSlices) {
    params.tiles_across = 0;
    std::fill_n(params.slice_starts, kMostSlices, UINT32_MAX);
    for (size_t i = 0; i < kMostSlices && first + i < slices.size(); ++i) {
      params.slices[i] = slices[first + i];
      params.slice_starts[i] = params.tiles_across;
      params.tiles_across += params.slices[i].tiles_across;
    }
    enqueue(params);
  }
}

}  // namespace groupmm::short_groups
