// One warp of each cluster claims tiles and posts them to every role in both blocks.
#pragma once

#include "map_fetcher.cuh"

namespace groupmm::sm90 {

__device__ inline void post_tile(Shared& shared, int slot, const Tile& tile, int block) {
  const uint32_t to = address_in_cta(block, &shared.tiles[slot]);
  const uint32_t barrier = address_in_cta(block, &shared.tile_posted[slot]);
  const int4* words = reinterpret_cast<const int4*>(&tile);
  shared.tile_posted[slot].arrive_and_expect_tx(sizeof(Tile), block, true);
#pragma unroll
  for (int i = 0; i < sizeof(Tile) / sizeof(int4); ++i) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to + i * uint32_t(sizeof(int4))),
        "r"(words[i].x), "r"(words[i].y), "r"(words[i].z), "r"(words[i].w), "r"(barrier)
        : "memory");
  }
}

// A tile with two boxes of columns would leave the second block idle, so each gets one of them.
__device__ inline Tile spread(Tile tile, int block) {
  if (tile.n > kBoxSize && tile.n <= kBlockCols) {
    tile.col -= block * kBoxSize;
    tile.n = block == 0 ? kBoxSize : tile.n + kBoxSize;
  }
  return tile;
}

__device__ inline void run_scheduler(const Params& params, Shared& shared) {
  MapFetcher maps;
  Ring<kTileSlots> ring;
  if (cute::block_rank_in_cluster() > 0) {
    while (params.has_lists && maps.pass_on(params, shared, ring)) ring.advance();
    return;
  }
  const TileScheduler& source = params.tiles;
  const int worker = blockIdx.x / kClusterSize, workers = gridDim.x / kClusterSize;
  SchedulerState cursor;
  cursor.open(source);
  for (int64_t ticket = worker - workers;; ring.advance()) {
    const Tile tile = cursor.resolve(source, workers, ticket);
    if (lane() < kClusterSize) {
      post_tile(shared, ring.slot, params.spreads ? spread(tile, lane()) : tile, lane());
    }
    if (params.has_lists) maps.pass_on(params, shared, ring);
    if (tile.group < 0) return;
    // This wait frees the slot for its next lap. The loaders end it late in a tile, so that no
    // cluster sits on work that an idle one could do.
    shared.tile_taken[ring.slot].wait(ring.phase);
    ticket = cursor.fetch_index(source);
  }
}

// How many of this block's consumers have a box of `b`. With gates, both have one or neither has.
__device__ inline int live_consumers(const Params& params, const Tile& tile) {
  return params.gates && col_boxes(tile) ? kConsumers : col_boxes(tile);
}

// The first column of `b` in one of this block's boxes.
__device__ inline int box_col(const Params& params, const Tile& tile, int box) {
  const int col = tile.col + block_col();
  return params.gates ? col / 2 + box * params.gates : col + box * kBoxSize;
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

// One warp's view of the posted tiles. The whole warp calls it.
class TileReader {
 public:
  __device__ explicit TileReader(const Params& params) : awaits_maps_(params.has_lists) {}

  __device__ TileInLanes next(Shared& shared) {
    const TileInLanes tile = read(shared);
    if (tile.is_work()) give_up_slot(shared);
    return tile;
  }

  // Returns false when the work has run out.
  __device__ bool next(Shared& shared, Tile& tile) {
    tile = next(shared).gathered();
    return tile.group >= 0;
  }

  // The two halves of `next`.
  __device__ TileInLanes read(Shared& shared) {
    (awaits_maps_ ? shared.tile_mapped : shared.tile_posted)[ring_.slot].wait(ring_.phase);
    const int* words = reinterpret_cast<const int*>(&shared.tiles[ring_.slot]);
    const TileInLanes tile{words[lane() % TileInLanes::kWords]};
    __syncwarp();  // every lane has its word before the slot is given up
    ring_.advance();
    return tile;
  }

  __device__ void give_up_slot(Shared& shared) const {
    shared.tile_taken[(ring_.slot + kTileSlots - 1) % kTileSlots].arrive(0, lane() == 0);
  }

 private:
  const bool awaits_maps_;
  Ring<kTileSlots> ring_;
};

}  // namespace groupmm::sm90
