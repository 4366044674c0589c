// What the kernels for small-M groups share: their arguments, and how a CTA finds its work.
//
// Each CTA looks its tiles up itself, so no launch comes first.
#pragma once

#include <algorithm>

#include "segments.cuh"
#include "setup.cuh"

namespace groupmm::small_m {

constexpr int kMostOutputs = 4;

struct Params {
  GroupSource groups;         // from `as_m_tiles`; without ragged rows, each row is a group
  unsigned m_tiles, tiles_n;  // upper bounds
  unsigned output_starts[kMostOutputs];  // among the tiles across
  int tile_cols;
  bool writes_zeros, has_tables;
  bool goes_down_first;  // so that a group's tiles find their weights in the cache
  bool follows_shrink;   // so all that it reads but `a` was written before that kernel began
  const int* order;
  FusedOutput outputs[kMostOutputs];
  Adapters adapters;

  int64_t tiles() const { return int64_t(m_tiles) * tiles_n; }
};

// A tile's place among the rows: a group, and which of its M-tiles.
struct alignas(16) MTile {
  int group;  // negative once the M-tiles have run out
  int start, rows, index;
};

// A tile's place among the columns: an output, and which of its tiles across.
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

// The caller may change its tables meanwhile, so only one thread of a CTA may read them.
template <class Input>
__device__ __forceinline__ Adapter<Input> adapter_of(const Params& params, int group,
                                                     NTile n_tile) {
  const FusedOutput& fused = params.outputs[n_tile.output];
  const gmm_matrix& b = fused.b.first;
  Adapter<Input> adapter{{static_cast<const Input*>(b.data) + group * fused.b.group_stride,
                          b.row_stride, b.col_stride},
                         fused.n,
                         fused.k,
                         1};
  if (group == params.groups.groups) {
    adapter.n = adapter.k = 0;
  } else if (params.has_tables) {
    adapter = params.adapters.of<Input>(group, fused);
  }
  return adapter;
}

template <class Config, class Input>
__device__ __forceinline__ Work<Input> look_up(const Params& params, MTile m_tile, NTile n_tile,
                                               const Adapter<Input>& adapter) {
  const GroupSource& groups = params.groups;
  const FusedOutput& fused = params.outputs[n_tile.output];
  if (params.goes_down_first && m_tile.rows > Config::kBlockM) {
    const unsigned m_tiles = ceil_div<unsigned>(m_tile.rows, Config::kBlockM);
    const uint64_t tile = uint64_t(unsigned(m_tile.index)) * fused.tiles_n + n_tile.index;
    n_tile.index = tile / m_tiles;
    m_tile.index = unsigned(tile) - n_tile.index * m_tiles;
  }
  const int row = m_tile.index * Config::kBlockM, col = n_tile.index * params.tile_cols;
  const Rows rows{params.order, m_tile.start + row, min(Config::kBlockM, m_tile.rows - row)};
  const auto within = [&](int cols) { return max(0, min(params.tile_cols, cols - col)); };
  const int computed_n = adapter.k > 0 ? within(adapter.n) : 0;
  const int cols = params.writes_zeros          ? within(fused.n)
                   : groups.writes_zero_k_tiles ? within(adapter.n)
                                                : computed_n;
  return {{m_tile.group, 0, 0, adapter.k, 0, rows.count, col, cols},
          rows,
          adapter.weights.from(0, col),
          computed_n,
          fused.output.alpha * adapter.scale,
          groups.ragged_rows && m_tile.rows <= Config::kBlockM};
}

// A whole warp calls it. The M-tile is no earlier than the last that `chunk` found.
template <class Config>
__device__ __forceinline__ MTile seek_m_tile(GroupChunk& chunk, const GroupSource& groups,
                                             unsigned index) {
  const TileCoord place = chunk.seek(groups, {Config::kBlockM, 1, 1}, index);
  return {place.index, place.group.start, place.group.m, int(place.tile)};
}

// The first warp finds an M-tile, which is no earlier than its last, and one thread then calls
// `post`.
template <class Config, class Post>
__device__ __forceinline__ void scan_for(const GroupSource& groups, unsigned index, bool is_first,
                                         Post post) {
  __shared__ GroupChunk chunks[kWarpSize];
  if (threadIdx.x >= kWarpSize) return;
  MTile m_tile{index < groups.groups ? int(index) : -1, int(index), 1};
  if (groups.ragged_rows) {
    if (is_first) chunks[lane()].open(groups);
    m_tile = seek_m_tile<Config>(chunks[lane()], groups, index);
  }
  if (lane() == 0) post(m_tile);
}

// Only a group's last M-tile is not full, and the tail is one more group.
inline unsigned most_m_tiles(const Job& job) {
  const unsigned rows = job.gemm().shape.m;
  return std::min(rows, job.gemm().groups + 1 + rows / job.kernel.tile.m);
}

// Its groups become one column wide, so that its tiles are M-tiles.
inline GroupSource as_m_tiles(GroupSource groups) {
  groups.shape.n = groups.shape.k = 1;
  return groups;
}

inline Tiling m_tiling(const Job& job) { return {job.kernel.tile.m, 1, 1}; }

// Everything but the outputs. It queues the set-up launches, and the one that groups rows.
inline Params finish_setup(const Job& job, Setup& setup) {
  const gmm_gemm& gemm = job.gemm();
  const gmm_segments plain{gemm.groups}, &segments = gemm.segments ? *gemm.segments : plain;
  const size_t ids = segments.has_ids_per_row ? gemm.shape.m : gemm.groups;
  Params params{};
  params.adapters = {{setup.table(segments.ids, ids), int(segments.adapters),
                      gemm.segments ? bad_adapters_flag() : nullptr},
                     setup.table(segments.ranks, segments.adapters),
                     setup.table(segments.scales, segments.adapters),
                     segments.rank_limits_k != 0};
  GroupSource& groups = params.groups = as_m_tiles(setup.finish_without_tiles());
  params.writes_zeros = groups.writes_tail;
  const bool has_set_up = Setup::workspace_bytes(job.launch) > TileScheduler::workspace_bytes(gemm);
  params.follows_shrink = segments.is_grouped && !has_set_up;
  params.has_tables = gemm.segments || gemm.b.list;
  params.goes_down_first = true;
  // With one too many, some CTA reads all the offsets and flags bad ones.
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

// Calls `enqueue` with the arguments of each GEMM launch that the job needs.
template <class Enqueue>
void for_each_launch(const Job& job, int tile_cols, Enqueue enqueue) {
  const gmm_gemm& gemm = job.gemm();
  Setup setup(job);
  std::vector<FusedOutput> outputs;
  for (const gmm_gemm* given = &gemm; given; given = given->next_output) {
    Output output = setup.output(false);
    output.d = setup.operand(given->d, Ragged::kNone);
    const size_t adapters = gemm.segments ? gemm.segments->adapters : 0;
    outputs.push_back({given->a.first, setup.operand(given->b, Ragged::kNone),
                       setup.table(given->b.addresses, adapters), output, given->shape.n,
                       given->shape.k, unsigned(std::max(1, ceil_div(given->shape.n, tile_cols)))});
  }
  Params params = finish_setup(job, setup);
  params.tile_cols = tile_cols;
  for (size_t first = 0; first < outputs.size(); first += kMostOutputs) {
    params.tiles_n = 0;
    std::fill_n(params.output_starts, kMostOutputs, UINT32_MAX);
    for (size_t i = 0; i < kMostOutputs && first + i < outputs.size(); ++i) {
      params.outputs[i] = outputs[first + i];
      params.output_starts[i] = params.tiles_n;
      params.tiles_n += params.outputs[i].tiles_n;
    }
    enqueue(params);
  }
}

}  // namespace groupmm::small_m
