// The store warp issues the TMA stores of what the consumers have staged. The proxy fence before a
// store and the wait after it would each cost a consumer as much as a k-block.
#pragma once

#include "staged_epilogue.cuh"

namespace groupmm::sm90 {

template <Gather kGather>
__device__ __forceinline__ void run_store_warp(const Params& params, SharedStorage& shared) {
  static_assert(kConsumers == 2);
  const bool issues = cute::elect_one_sync();
  int phases[kConsumers] = {};
  for_each_half<kGather>(
      params, shared, [&](const Tile& tile, int first_row, int col, int consumers) {
        if (!issues) return;
        TmaCoord d;
        d.move_to(params.d, tile, tile.row + tile.m);
#pragma unroll
        for (int consumer = 0; consumer < kConsumers; ++consumer) {
          if (consumer < consumers) {
            shared.staging_full[consumer].wait(phases[consumer]);
            phases[consumer] ^= 1;
            cute::tma_store_fence();
            const int first_col = col + consumer * kBoxSize;
#pragma unroll
            for (int box = 0; box < kHalfRows / kBoxSize; ++box) {
              const int row = first_row + box * kBoxSize;
              if (row >= tile.m || (kSplitsRows<kGather> && first_col >= tile.n)) break;
              cute::SM90_TMA_STORE_4D::copy(d.map, &shared.staging[consumer][box],
                                            d.inner + tile.col + first_col,
                                            d.outer + tile.row + row, d.coord2, d.batch);
            }
          }
          cute::tma_store_arrive();
        }
        cute::tma_store_wait<1>();
        shared.staging_empty[0].arrive();
        cute::tma_store_wait<0>();
        if (consumers > 1) shared.staging_empty[1].arrive();
      });
}

}  // namespace groupmm::sm90
