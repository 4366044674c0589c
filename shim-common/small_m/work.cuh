// What the kernels for short groups share: their arguments, and how a block finds its work.
//
// Each block looks its tiles up itself, so no launch comes first.
#pragma once

#include <algorithm>

#include "flags.cuh"
#include "segments.cuh"
#include "setup.cuh"

namespace groupmm::small_m {

constexpr int kMostOutputs = 4;

struct Params {
  GroupSource groups;              // as strips; unless it has ragged rows, each row is a group
  unsigned m_tiles, tiles_across;  // no fewer than there are
  unsigned output_starts[kMostOutputs];  // among the tiles across
  int tile_cols;
  bool writes_zeros, has_tables;
  bool goes_down_first;  // so that a group's tiles find their weights in the cache
  bool follows_shrink;   // so all that it reads but `a` was written before that kernel began
  const int* order;
  FusedOutput outputs[kMostOutputs];
  Adapters adapters;

  int64_t tiles() const { return int64_t(m_tiles) * tiles_across; }
};

// A tile's place among the rows: a group, and which of its strips.
struct alignas(16) MTile {
  int group;  // negative once the strips have run out
  int start, rows, index;
};

// A tile's place among the columns: a slice, and which of its tiles across.
struct NTile {
  unsigned output = 0, index;

  __device__ NTile(const Params& params, unsigned across) : index(across) {
#pragma unroll
    for (int i = 1; i < kMostOutputs; ++i) {
      if (across < params.output_starts[i]) continue;
      output = i;
      index = across - params.output_starts[i];
    }
  }
};

// A tile, with all that was looked up for it.
template <class Input>
struct Work {
  Tile tile;  // its columns are all that are written, which may be none
  Rows rows;
  Matrix<const Input> weights;
  int computed_n;
  float scale;
  bool reads_weights_alone;  // as far as it can tell
};

// The caller may change its tables meanwhile, so only one thread of a block may read them.
template <class Input>
__device__ __forceinline__ Adapter<Input> adapter_of(const Params& params, int group,
                                                     NTile column) {
  const FusedOutput& slice = params.outputs[column.output];
  const gmm_matrix& b = slice.b.first;
  Adapter<Input> adapter{{static_cast<const Input*>(b.data) + group * slice.b.group_stride,
                          b.row_stride, b.col_stride},
                         slice.n,
                         slice.k,
                         1};
  if (group == params.groups.groups) {
    adapter.n = adapter.k = 0;
  } else if (params.has_tables) {
    adapter = params.adapters.of<Input>(group, slice);
  }
  return adapter;
}

template <class Config, class Input>
__device__ __forceinline__ Work<Input> look_up(const Params& params, MTile strip, NTile column,
                                               const Adapter<Input>& adapter) {
  const GroupSource& groups = params.groups;
  const FusedOutput& slice = params.outputs[column.output];
  if (params.goes_down_first && strip.rows > Config::kBlockM) {
    const unsigned strips = ceil_div<unsigned>(strip.rows, Config::kBlockM);
    const uint64_t tile = uint64_t(unsigned(strip.index)) * slice.tiles_across + column.index;
    column.index = tile / strips;
    strip.index = unsigned(tile) - column.index * strips;
  }
  const int row = strip.index * Config::kBlockM, col = column.index * params.tile_cols;
  const Rows rows{params.order, strip.start + row, min(Config::kBlockM, strip.rows - row)};
  const auto within = [&](int cols) { return max(0, min(params.tile_cols, cols - col)); };
  const int computed_n = adapter.k > 0 ? within(adapter.n) : 0;
  const int cols = params.writes_zeros          ? within(slice.n)
                   : groups.writes_zero_k_tiles ? within(adapter.n)
                                                : computed_n;
  return {{strip.group, 0, 0, adapter.k, 0, rows.count, col, cols},
          rows,
          adapter.weights.from(0, col),
          computed_n,
          slice.output.alpha * adapter.scale,
          groups.ragged_rows && strip.rows <= Config::kBlockM};
}

// A whole warp calls it. The strip is no earlier than the window's last.
template <class Config>
__device__ __forceinline__ MTile seek_m_tile(GroupChunk& chunk, const GroupSource& groups,
                                             unsigned index) {
  const TilePlace place = chunk.seek(groups, {Config::kBlockM, 1, 1}, index);
  return {place.index, place.group.start, place.group.m, int(place.tile)};
}

// The first warp finds a strip, which is no earlier than its last, and one thread then calls
// `post`.
template <class Config, class Post>
__device__ __forceinline__ void scan_for(const GroupSource& groups, unsigned index, bool is_first,
                                         Post post) {
  __shared__ GroupChunk chunks[kWarpSize];
  if (threadIdx.x >= kWarpSize) return;
  MTile strip{index < groups.groups ? int(index) : -1, int(index), 1};
  if (groups.ragged_rows) {
    if (is_first) chunks[lane()].open(groups);
    strip = seek_m_tile<Config>(chunks[lane()], groups, index);
  }
  if (lane() == 0) post(strip);
}

// Only a group's last strip is not full, and the tail is one more group.
inline unsigned most_m_tiles(const Job& job) {
  const unsigned rows = job.launch.shape.m;
  return std::min(rows, job.launch.groups + 1 + rows / job.kernel.tile_m);
}

// Its groups become one column wide, so that its tiles are strips of rows.
inline GroupSource as_m_tiles(GroupSource groups) {
  groups.shape.n = groups.shape.k = 1;
  return groups;
}

inline Tiling m_tiling(const Job& job) { return {int(job.kernel.tile_m), 1, 1}; }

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
  GroupSource& groups = params.groups = as_m_tiles(setup.finish_without_tiles());
  params.writes_zeros = groups.writes_tail;
  const bool has_set_up = Setup::workspace_bytes(launch) > TileScheduler::scratch_bytes(launch);
  params.follows_shrink = segments.is_grouped && !has_set_up;
  params.has_tables = launch.segments || launch.b.list;
  params.goes_down_first = true;
  // With one too many, some block reads all the offsets and flags bad ones.
  params.m_tiles = most_m_tiles(job) + 1;
  if (segments.grouping) {
    if (!segments.is_grouped) group_rows(job, params.adapters.ids);
    groups.offsets = {segments.grouping, 1, true};
    params.adapters.ids.table = {};
    params.order = segments.grouping + segments.adapters + 1;
  } else if (segments.has_ids_per_row) {
    groups.ragged_rows = false;
  }
  if (groups.ragged_rows) groups = setup.with_prefix_sums(groups, m_tiling(job));
  return params;
}

// Calls `enqueue` with the arguments of each product launch that the job needs.
template <class Enqueue>
void for_each_launch(const Job& job, int tile_cols, Enqueue enqueue) {
  const gmm_launch& launch = job.launch;
  Setup setup(job);
  std::vector<FusedOutput> slices;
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
  for (size_t first = 0; first < slices.size(); first += kMostOutputs) {
    params.tiles_across = 0;
    std::fill_n(params.output_starts, kMostOutputs, UINT32_MAX);
    for (size_t i = 0; i < kMostOutputs && first + i < slices.size(); ++i) {
      params.outputs[i] = slices[first + i];
      params.output_starts[i] = params.tiles_across;
      params.tiles_across += params.outputs[i].tiles_across;
    }
    enqueue(params);
  }
}

}  // namespace groupmm::small_m
