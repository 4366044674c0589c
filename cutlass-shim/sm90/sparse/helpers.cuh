// The first warpgroup: one warp claims tiles, and the others take turns to fill the stages.
#pragma once

#include "slab.cuh"

namespace groupmm::sm90::sparse {

// A step has up to 20 boxes, which a warp issues one by one, and an index to wait for.
constexpr int kLoaders = 3;

// A tile is claimed only when so few steps of the one before it are left to load. Lines differ in
// length, so an earlier claim would go to a block that is not the first to be free.
constexpr int kClaimSteps = 6;

template <class Memory>
__device__ __forceinline__ void run_scheduler(const Params& params, Memory& shared) {
  groupmm::sparse::TileScheduler::State cursor;
  Tile tile = cursor.first(params.source, blockIdx.x);
  Ring<1> wanted;
  for (Ring<kTileSlots> ring;; ring.advance(), wanted.advance()) {
    shared.tile_taken[ring.slot].wait(ring.phase ^ 1);
    if (lane() == 0) {
      shared.tiles[ring.slot] = tile;
      shared.tile_posted[ring.slot].arrive();
    }
    if (tile.group < 0) return;
    shared.tile_wanted.wait(wanted.phase);
    tile = cursor.next(params.source, gridDim.x);
  }
}

// Calls `work` with the whole warp for each posted tile.
template <class Memory, class Work>
__device__ __forceinline__ void for_each_posted(Memory& shared, Work work) {
  for (Ring<kTileSlots> ring;; ring.advance()) {
    shared.tile_posted[ring.slot].wait(ring.phase);
    const Tile tile = shared.tiles[ring.slot];
    if (uniform(tile.group) < 0) return;
    shared.tile_taken[ring.slot].arrive();
    work(tile);
  }
}

// Each lane has one box of every step that is its warp's.
template <int kBlock>
class BoxLoader {
 public:
  __device__ explicit BoxLoader(const Params& params) : params_(params) {
    const Slabs slabs{kBlock, params.samples()};
    const Slab a = slabs.a(params.a.is_row_major), b = slabs.b(params.b.is_row_major);
    is_a_ = lane() < a.boxes();
    const Slab slab = is_a_ ? a : b;
    const int box = is_a_ ? lane() : lane() - a.boxes();
    place_ = slab.place_of(box);
    depth_ = slab.depth_of(box);
    bytes_ = box < slab.boxes() ? slab.box_bytes() : 0;
    offset_ = slab.offset(place_, depth_) + (is_a_ ? offsetof(Stage, a) : 0);
  }

  // It reads its index before it waits for the stage.
  __device__ __forceinline__ void load(const Tile& tile, int first, Shared<kBlock>& shared,
                                       int slot, int phase) const {
    const int depth = first + depth_;
    const int bytes = depth < tile.k && (is_a_ || place_ < tile.n) ? bytes_ : 0;
    const bool samples = params_.samples(), needs_entry = bytes > 0 && !(samples && is_a_);
    const int along = samples ? tile.col + place_ : depth, within = along % kBlock;
    const gmm_entry* entries = params_.source.tiles.sparsity.lines.entries + tile.first_entry;
    const gmm_entry entry = needs_entry ? entries[along / kBlock] : gmm_entry{};
    const int gathered = entry.place * kBlock + within;

    const Mapped& operand = is_a_ ? params_.a : params_.b;
    const int row = samples ? (is_a_ ? tile.row + place_ : depth) : (is_a_ ? place_ : gathered);
    const int col = samples ? (is_a_ ? depth : gathered) : (is_a_ ? within : tile.col + place_);
    const Corner at(operand, row, col, is_a_ && !samples ? entry.block : tile.group, tile.start);

    const int total = __reduce_add_sync(kAllLanes, bytes);
    shared.empty[slot].wait(phase ^ 1);
    if (lane() == 0) shared.full[slot].arrive_and_expect_tx(total);
    if (bytes > 0) {
      cute::SM90_TMA_LOAD_4D::copy(&operand.map, reinterpret_cast<uint64_t*>(&shared.full[slot]),
                                   uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   reinterpret_cast<char*>(&shared.stages[slot]) + offset_,
                                   at.inner, at.outer, at.group, at.batch);
    }
    __syncwarp();
  }

 private:
  using Stage = typename Shared<kBlock>::Stage;

  const Params& params_;
  bool is_a_;
  int place_, depth_, bytes_, offset_;
};

template <int kBlock>
__device__ __forceinline__ void run_loader(const Params& params, Shared<kBlock>& shared, int turn) {
  static_assert(kLoaders <= Shared<kBlock>::kStages, "or a wait could be a whole lap early");
  const BoxLoader<kBlock> loader(params);
  const bool claims = turn == 0 && lane() == 0;
  Ring<Shared<kBlock>::kStages> ring;
  for_each_posted(shared, [&](const Tile& tile) {
    const int steps = uniform(ceil_div(tile.k, kBoxSize));
    if (claims && steps <= kClaimSteps) shared.tile_wanted.arrive();
    for (int step = 0; step < steps; ++step, ring.advance()) {
      if (turn == 0) loader.load(tile, step * kBoxSize, shared, ring.slot, ring.phase);
      turn = turn == 0 ? kLoaders - 1 : turn - 1;
      if (claims && steps - step - 1 == kClaimSteps) shared.tile_wanted.arrive();
    }
  });
}

}  // namespace groupmm::sm90::sparse
