// The scheduler warp of a cluster's first CTA claims tiles, and broadcasts each one to both CTAs
// through a two-stage pipeline in shared memory.
#pragma once

#include "map_prefetch.cuh"

namespace groupmm::sm90 {

__device__ inline void broadcast_tile(SharedStorage& shared, int stage, const Tile& tile, int cta) {
  const uint32_t to = address_in_cta(cta, &shared.tiles[stage]);
  const uint32_t barrier = address_in_cta(cta, &shared.tile_full[stage]);
  const int4* words = reinterpret_cast<const int4*>(&tile);
  shared.tile_full[stage].arrive_and_expect_tx(sizeof(Tile), cta, true);
#pragma unroll
  for (int i = 0; i < sizeof(Tile) / sizeof(int4); ++i) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to + i * uint32_t(sizeof(int4))),
        "r"(words[i].x), "r"(words[i].y), "r"(words[i].z), "r"(words[i].w), "r"(barrier)
        : "memory");
  }
}

// A tile with 64 < N <= 128 would leave the second CTA idle, so each CTA gets one of its two boxes.
__device__ inline Tile split_n_across_ctas(Tile tile, int cta) {
  if (tile.n > kBoxSize && tile.n <= kCtaN) {
    tile.col -= cta * kBoxSize;
    tile.n = cta == 0 ? kBoxSize : tile.n + kBoxSize;
  }
  return tile;
}

// Each CTA adds `cta_col` to the tile's column, which then leads to its gates or to their ups.
__device__ inline Tile gates_or_ups(Tile tile, int gate_cols, int cta) {
  tile.col = tile.col / 2 + cta * (gate_cols - kCtaN);
  return tile;
}

// The second CTA may get no rows.
__device__ inline Tile split_m_across_ctas(Tile tile, int m_multiple, int cta) {
  const int top = min(tile.m, round_up(ceil_div(tile.m, kClusterSize), m_multiple));
  tile.row += cta * top;
  tile.m = cta == 0 ? top : tile.m - top;
  return tile;
}

template <Gather kGather, Major kMajorA>
__device__ inline Tile part_of_cta(const Params& params, const Tile& tile, int cta) {
  if constexpr (kSplitsRows<kGather>) {
    return split_m_across_ctas(tile, kMajorA == Major::K ? kRowMultiple : kBoxSize, cta);
  }
  if (params.cta_gate_cols) return gates_or_ups(tile, params.cta_gate_cols, cta);
  return params.splits_narrow_tiles ? split_n_across_ctas(tile, cta) : tile;
}

// With `claims_ahead` it keeps both stages full, and the next tile's atomic in flight.
template <Gather kGather, Major kMajorA>
__device__ inline void run_scheduler_warp(const Params& params, SharedStorage& shared) {
  MapPrefetcher maps;
  PipelineState<kTileStages> pipe;
  if (cute::block_rank_in_cluster() > 0) {
    while (params.has_lists && maps.prefetch_and_signal(params, shared, pipe)) pipe.advance();
    return;
  }
  const TileScheduler& scheduler = params.tiles;
  const int cluster = blockIdx.x / kClusterSize, clusters = gridDim.x / kClusterSize;
  SchedulerState state;
  state.open(scheduler);
  for (int64_t claimed = cluster - clusters;; pipe.advance()) {
    const int64_t tile_index = of_lane(0, claimed);
    if (params.claims_ahead) claimed = state.fetch_index(scheduler);
    const Tile tile = state.resolve(scheduler, clusters, tile_index);
    shared.tile_empty[pipe.index].wait(pipe.phase ^ 1);
    if (lane() < kClusterSize) {
      broadcast_tile(shared, pipe.index, part_of_cta<kGather, kMajorA>(params, tile, lane()),
                     lane());
    }
    if (params.has_lists) maps.prefetch_and_signal(params, shared, pipe);
    if (tile.group < 0) return;
    if (params.claims_ahead) continue;
    // The TMA warps arrive late in a tile, so that no cluster holds work that an idle one could do.
    shared.tile_empty[pipe.index].wait(pipe.phase);
    claimed = state.fetch_index(scheduler);
  }
}

// How many of this CTA's consumers have a box of B. With gates, both have one or neither has.
template <Gather kGather>
__device__ inline int live_consumers(const Params& params, const Tile& tile) {
  if constexpr (kSplitsRows<kGather>) return tile.m > 0 ? kConsumers : 0;
  return params.gate_cols && col_boxes(tile) ? kConsumers : col_boxes(tile);
}

// The first column of B in one of the two boxes of the half tile that begins at `half_col`.
__device__ inline int box_col(const Params& params, const Tile& tile, int half_col, int box) {
  const int col = tile.col + half_col;
  return params.gate_cols ? col / 2 + box * params.gate_cols : col + box * kBoxSize;
}

// A tile in one register: each lane has one of its words.
struct TileInLanes {
  static constexpr int kWords = sizeof(Tile) / sizeof(int);
  int word;

  __device__ bool is_work() const { return uniform(word) >= 0; }

  __device__ Tile gathered() const {
    int words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = of_lane(i, word);
    Tile tile;
    memcpy(&tile, words, sizeof tile);
    return tile;
  }
};

// One warp's end of the scheduler's pipeline. The whole warp calls each method.
class TileReader {
 public:
  __device__ explicit TileReader(const Params& params) : awaits_maps_(params.has_lists) {}

  __device__ TileInLanes next(SharedStorage& shared) {
    const TileInLanes tile = read(shared);
    if (tile.is_work()) release(shared);
    return tile;
  }

  // Returns false when the work has run out.
  __device__ bool next(SharedStorage& shared, Tile& tile) {
    tile = next(shared).gathered();
    return tile.group >= 0;
  }

  // The two halves of `next`.
  __device__ TileInLanes read(SharedStorage& shared) {
    (awaits_maps_ ? shared.maps_ready : shared.tile_full)[pipe_.index].wait(pipe_.phase);
    const int* words = reinterpret_cast<const int*>(&shared.tiles[pipe_.index]);
    const TileInLanes tile{words[lane() % TileInLanes::kWords]};
    __syncwarp();  // Every lane has its word before the stage is released.
    pipe_.advance();
    return tile;
  }

  __device__ void release(SharedStorage& shared) const {
    shared.tile_empty[(pipe_.index + kTileStages - 1) % kTileStages].arrive(0, lane() == 0);
  }

 private:
  const bool awaits_maps_;
  PipelineState<kTileStages> pipe_;
};

}  // namespace groupmm::sm90
