// The TMA warp, which keeps its CTA's pipeline stages filled with A and B.
#pragma once

#include "params.cuh"
#include "scheduler.cuh"

namespace groupmm::sm90 {

// The next tile is claimed this many k-blocks before the current one's loads end. The scheduler
// needs 3,000 to 5,000 cycles to find a tile, and the shortest k-block takes 550.
constexpr int kClaimAheadKBlocks = 10;

template <class Input, Major kMajorA>
constexpr bool kTakesExtraK = !kIsFp8<Input> && kMajorA == Major::K;

template <Major kMajor, bool kMulticast>
__device__ __forceinline__ void load_box(const TmaCoord& from, int mn, int k, Box& to,
                                         TransactionBarrier& barrier) {
  constexpr auto kHint = uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL);
  const int inner = from.inner + (kMajor == Major::K ? k : mn);
  const int outer = from.outer + (kMajor == Major::K ? mn : k);
  auto* const arrival = reinterpret_cast<uint64_t*>(&barrier);
  if constexpr (kMulticast) {
    constexpr uint16_t kAllCtas = (1 << kClusterSize) - 1;
    cute::SM90_TMA_LOAD_MULTICAST_4D::copy(from.map, arrival, kAllCtas, kHint, &to, inner, outer,
                                           from.coord2, from.batch);
  } else {
    cute::SM90_TMA_LOAD_4D::copy(from.map, arrival, kHint, &to, inner, outer, from.coord2,
                                 from.batch);
  }
}

// A few more instructions for each k-block slow the whole kernel. All lanes run the loop, so that
// its values stay in the uniform registers from which TMA instructions take them.
template <class Input, Major kMajorA, Major kMajorB, Gather kGather>
__device__ __forceinline__ void run_tma_warp(const Params& params, SharedStorage& shared) {
  constexpr int kBlockK = kBlockKOf<Input>;
  TransactionBarrier* const tma_barrier = params.masks_k ? shared.full_before_mask : shared.full;
  const int rank = uniform(cute::block_rank_in_cluster());
  TileReader tiles(params);
  StageState pipe;
  TmaCoord a, b;
  for (Tile tile; (tile = tiles.read(shared).gathered()).group >= 0;) {
    const int length = params.tiles.groups.ragged_k ? tile.k : tile.row + tile.m;
    a.move_to(params.a, tile, length);
    b.move_to(params.b, tile, length);
    // A gathered operand has no boxes to load.
    int a_boxes = 0, b_boxes = 0, cols[kConsumers];
    if constexpr (kSplitsRows<kGather>) {
      b_boxes = ceil_div(params.gate_cols ? round_up(tile.n, kCtaN) : tile.n, kBoxSize);
      for (int i = 0; i < kConsumers; ++i) cols[i] = box_col(params, tile, i * kCtaN, rank);
    } else {
      a_boxes = row_boxes(tile);
      if constexpr (kGather != Gather::kB) b_boxes = live_consumers<kGather>(params, tile);
      for (int i = 0; i < kConsumers; ++i) cols[i] = box_col(params, tile, cta_col(), i);
    }

    const auto load_k_block = [&](int k, bool is_extra = false) {
      Stage& stage = shared.stages[pipe.index];
      TransactionBarrier& barrier = tma_barrier[pipe.index];
      shared.empty[pipe.index].wait(pipe.phase ^ 1);
      pipe.advance();
      if (!cute::elect_one_sync()) return;
      barrier.arrive_and_expect_tx((a_boxes + b_boxes) * kBoxBytes);
#pragma unroll
      for (int i = 0; i < kConsumers && !kSplitsRows<kGather>; ++i) {
        if (i < b_boxes) load_box<kMajorB, false>(b, cols[i], k, stage.b[i], barrier);
      }
#pragma unroll
      for (int i = 0; i < kConsumers && kSplitsRows<kGather> && is_extra; ++i) {
        if (i < a_boxes)
          load_box<kMajorA, false>(a, tile.row + i * kBoxSize, k, stage.b[i], barrier);
      }
      // The two CTAs load alternate boxes of the operand that they share, and multicast each.
#pragma unroll
      for (int turn = 0; turn < kRowBoxes; turn += kClusterSize) {
        const int i = turn + rank;
        if constexpr (kSplitsRows<kGather>) {
          if (i < b_boxes)
            load_box<kMajorB, true>(b, cols[turn / kClusterSize], k, stage.a[i], barrier);
        } else if (i < a_boxes) {
          load_box<kMajorA, true>(a, tile.row + i * kBoxSize, k, stage.a[i], barrier);
        }
      }
    };
    const int own_k = kTakesExtraK<Input, kMajorA> ? min(tile.k, params.own_k) : tile.k;
    int k = 0;
#pragma unroll 1
    for (; k < own_k - kClaimAheadKBlocks * kBlockK; k += kBlockK) load_k_block(k);
    tiles.release(shared);
#pragma unroll 1
    for (; k < own_k; k += kBlockK) load_k_block(k);
    if (!kTakesExtraK<Input, kMajorA> || k >= tile.k) continue;
    // Extra K is never gathered.
    a.move_to(params.extra_a, tile, length);
    b.move_to(params.extra_b, tile, length);
    a_boxes = row_boxes(tile);
#pragma unroll 1
    for (int extra = 0; extra < tile.k - k; extra += kBlockK) load_k_block(extra, true);
  }
}

}  // namespace groupmm::sm90
