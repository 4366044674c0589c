// The operand loader: one warp of each block keeps the stages filled through the copy engine.
#pragma once

#include "params.cuh"
#include "scheduler.cuh"

namespace groupmm::sm90 {

// The scheduler needs 3,000 to 5,000 cycles to find a tile, and the shortest step takes 550.
constexpr int kStepsForClaim = 10;

template <Major kMajor, bool kMulticast>
__device__ __forceinline__ void load_box(const Cursor& from, int line, int k, Box& to,
                                         FullBarrier& barrier) {
  constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  const int inner = from.inner + (kMajor == Major::K ? k : line);
  const int outer = from.outer + (kMajor == Major::K ? line : k);
  auto* const arrival = reinterpret_cast<uint64_t*>(&barrier);
  if constexpr (kMulticast) {
    constexpr uint16_t kAllBlocks = (1 << kClusterSize) - 1;
    cute::SM90_TMA_LOAD_MULTICAST_4D::copy(from.map, arrival, kAllBlocks, kHint, &to, inner, outer,
                                           from.wrap, from.slice);
  } else {
    cute::SM90_TMA_LOAD_4D::copy(from.map, arrival, kHint, &to, inner, outer, from.wrap,
                                 from.slice);
  }
}

// A few more instructions in a step slow the whole kernel, so all lanes run the loop. Its values
// then stay in the uniform registers from which the copy engine takes them.
template <class Input, Major kMajorA, Major kMajorB>
__device__ __forceinline__ void run_loader(const Params& params, Shared& shared) {
  constexpr int kStepDepth = kStepDepthOf<Input>;
  FullBarrier* const landed = params.trims ? shared.untrimmed : shared.full;
  const int rank = uniform(cute::block_rank_in_cluster());
  TileReader tiles(params);
  StageRing ring;
  Cursor a, b;
  for (Tile tile; (tile = tiles.read(shared).gathered()).group >= 0;) {
    const int length = params.tiles.groups.ragged_k ? tile.k : tile.row + tile.m;
    a.move_to(params.a, tile, length);
    b.move_to(params.b, tile, length);
    const int a_boxes = row_boxes(tile), b_boxes = live_consumers(params, tile);
    const int cols[kConsumers] = {box_col(params, tile, 0), box_col(params, tile, 1)};

    const auto load_step = [&](int k) {
      Stage& stage = shared.stages[ring.slot];
      FullBarrier& barrier = landed[ring.slot];
      shared.empty[ring.slot].wait(ring.phase ^ 1);
      ring.advance();
      if (!cute::elect_one_sync()) return;
      barrier.arrive_and_expect_tx((a_boxes + b_boxes) * kBoxBytes);
#pragma unroll
      for (int i = 0; i < kConsumers; ++i) {
        if (i < b_boxes) load_box<kMajorB, false>(b, cols[i], k, stage.b[i], barrier);
      }
      // The blocks take turns with the boxes of `a`, and each sends its own to both.
#pragma unroll
      for (int turn = 0; turn < kRowBoxes; turn += kClusterSize) {
        const int i = turn + rank;
        if (i < a_boxes) {
          load_box<kMajorA, true>(a, tile.row + i * kBoxSize, k, stage.a[i], barrier);
        }
      }
    };
    int k = 0;
#pragma unroll 1
    for (; k < tile.k - kStepsForClaim * kStepDepth; k += kStepDepth) load_step(k);
    tiles.give_up_slot(shared);
#pragma unroll 1
    for (; k < tile.k; k += kStepDepth) load_step(k);
  }
}

}  // namespace groupmm::sm90
