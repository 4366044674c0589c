// The producer warpgroup: one scheduler warp, and three TMA warps that take the k-blocks in turn.
#pragma once

#include "smem_tile.cuh"

namespace groupmm::sm90::sparse {

// One warp would be too slow: a k-block has up to 20 boxes, which a warp issues one by one, and a
// block index to wait for.
constexpr int kTmaWarps = 3;

// The next tile is claimed only when this many k-blocks are left to load. Block rows differ in
// length, so an earlier claim could go to a CTA that is not the first to be free.
constexpr int kClaimAheadKBlocks = 6;

template <class Storage>
__device__ __forceinline__ void run_scheduler_warp(const Params& params, Storage& shared) {
  groupmm::sparse::TileScheduler::State state;
  Tile tile = state.first(params.scheduler, blockIdx.x);
  PipelineState<1> wanted;
  for (PipelineState<kTileStages> pipe;; pipe.advance(), wanted.advance()) {
    shared.tile_empty[pipe.index].wait(pipe.phase ^ 1);
    if (lane() == 0) {
      shared.tiles[pipe.index] = tile;
      shared.tile_full[pipe.index].arrive();
    }
    if (tile.group < 0) return;
    shared.tile_wanted.wait(wanted.phase);
    tile = state.next(params.scheduler, gridDim.x);
  }
}

// Calls `work` with the whole warp for each scheduled tile.
template <class Storage, class Work>
__device__ __forceinline__ void for_each_scheduled_tile(Storage& shared, Work work) {
  for (PipelineState<kTileStages> pipe;; pipe.advance()) {
    shared.tile_full[pipe.index].wait(pipe.phase);
    const Tile tile = shared.tiles[pipe.index];
    if (uniform(tile.group) < 0) return;
    shared.tile_empty[pipe.index].arrive();
    work(tile);
  }
}

// Each lane loads one box of each k-block that falls to its warp.
template <int kBlock>
class BoxCopy {
 public:
  __device__ explicit BoxCopy(const Params& params) : params_(params) {
    const SmemTiles smem_tiles{kBlock, params.is_output_sparse()};
    const SmemTile a = smem_tiles.a(params.a.is_row_major), b = smem_tiles.b(params.b.is_row_major);
    is_a_ = lane() < a.boxes();
    const SmemTile smem_tile = is_a_ ? a : b;
    const int box = is_a_ ? lane() : lane() - a.boxes();
    mn_ = smem_tile.mn_of(box);
    k_ = smem_tile.k_of(box);
    bytes_ = box < smem_tile.boxes() ? smem_tile.box_bytes() : 0;
    offset_ = smem_tile.offset(mn_, k_) + (is_a_ ? offsetof(Stage, a) : 0);
  }

  // It loads its block index before it waits for the stage.
  __device__ __forceinline__ void load(const Tile& tile, int first, SharedStorage<kBlock>& shared,
                                       int stage, int phase) const {
    const int k = first + k_;
    const int bytes = k < tile.k && (is_a_ || mn_ < tile.n) ? bytes_ : 0;
    const bool is_output_sparse = params_.is_output_sparse(),
               needs_entry = bytes > 0 && !(is_output_sparse && is_a_);
    const int along = is_output_sparse ? tile.col + mn_ : k, within = along % kBlock;
    const gmm_entry* entries = params_.scheduler.tiles.sparsity.rows.entries + tile.first_entry;
    const gmm_entry entry = needs_entry ? entries[along / kBlock] : gmm_entry{};
    const int gathered = entry.col * kBlock + within;

    const Mapped& operand = is_a_ ? params_.a : params_.b;
    const int row = is_output_sparse ? (is_a_ ? tile.row + mn_ : k) : (is_a_ ? mn_ : gathered);
    const int col = is_output_sparse ? (is_a_ ? k : gathered) : (is_a_ ? within : tile.col + mn_);
    const BoxCoord at(operand, row, col, is_a_ && !is_output_sparse ? entry.block : tile.group,
                      tile.start);

    const int total = __reduce_add_sync(kAllLanes, bytes);
    shared.empty[stage].wait(phase ^ 1);
    if (lane() == 0) shared.full[stage].arrive_and_expect_tx(total);
    if (bytes > 0) {
      cute::SM90_TMA_LOAD_4D::copy(&operand.map, reinterpret_cast<uint64_t*>(&shared.full[stage]),
                                   uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL),
                                   reinterpret_cast<char*>(&shared.stages[stage]) + offset_,
                                   at.inner, at.outer, at.group, at.batch);
    }
    __syncwarp();
  }

 private:
  using Stage = typename SharedStorage<kBlock>::Stage;

  const Params& params_;
  bool is_a_;
  int mn_, k_, bytes_, offset_;
};

template <int kBlock>
__device__ __forceinline__ void run_tma_warp(const Params& params, SharedStorage<kBlock>& shared,
                                             int turn) {
  static_assert(kTmaWarps <= SharedStorage<kBlock>::kStages,
                "or a wait could be a whole lap early");
  const BoxCopy<kBlock> copy(params);
  const bool claims = turn == 0 && lane() == 0;
  PipelineState<SharedStorage<kBlock>::kStages> pipe;
  for_each_scheduled_tile(shared, [&](const Tile& tile) {
    const int k_blocks = uniform(ceil_div(tile.k, kBoxSize));
    if (claims && k_blocks <= kClaimAheadKBlocks) shared.tile_wanted.arrive();
    for (int k_block = 0; k_block < k_blocks; ++k_block, pipe.advance()) {
      if (turn == 0) copy.load(tile, k_block * kBoxSize, shared, pipe.index, pipe.phase);
      turn = turn == 0 ? kTmaWarps - 1 : turn - 1;
      if (claims && k_blocks - k_block - 1 == kClaimAheadKBlocks) shared.tile_wanted.arrive();
    }
  });
}

}  // namespace groupmm::sm90::sparse
