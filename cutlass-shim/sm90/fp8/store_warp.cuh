// The store warp does the part of the epilogue that needs no accumulators: it loads the columns'
// scales and biases, and issues the TMA stores. That would cost each consumer as much as two
// k-blocks.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "../scheduler.cuh"
#include "k_block_scales.cuh"

namespace groupmm::sm90::fp8 {

struct Fp8Storage : SharedStorage {
  float2 columns[kCtaN];  // each one's scale and bias
};

// Otherwise the consumers store the tile themselves.
__device__ inline bool uses_tma_store(const Params& params, const Tile& tile) {
  return params.d_uses_tma && tile.k > 0;
}

// `staging` has room for the first sub-tile. The second overwrites the consumer's own rows of A in
// the tile's last pipeline stage, which the store warp then releases on the consumers' behalf.
__device__ inline bool borrows_stage(const Params& params, const Tile& tile) {
  return uses_tma_store(params, tile) && has_second_subtile(tile);
}

__device__ inline Box& staging_box(SharedStorage& shared, int last_stage, int subtile, int consumer,
                                   int box) {
  return subtile == 0 ? shared.staging[consumer][box]
                      : shared.stages[last_stage].a[box * kConsumers + consumer];
}

class StoreWarp {
 public:
  __device__ StoreWarp(const Params& params, const Scales& scales, Fp8Storage& shared)
      : params_(params), scales_(scales), shared_(shared) {}

  __device__ __forceinline__ void run() {
    TileReader tiles(params_);
    Tile tile, next;
    for (tiles.next(shared_, tile); tile.group >= 0; tile = next) {
      last_stage_ = (last_stage_ + ceil_div(tile.k, kBlockK)) % kStages;
      const bool has_work = cta_col() < tile.n;
      if (has_work) prepare(tile);
      // The scheduler claims no further tile until every warp has read this one.
      tiles.next(shared_, next);
      prefetch_scales(scales_, next);
      if (has_work) store(tile);
    }
    cute::tma_store_wait<0>();  // Shared memory must outlive TMA's reads of it.
  }

 private:
  __device__ __forceinline__ void prepare(const Tile& tile) const {
    const Output& output = params_.output;
#pragma unroll 2
    for (int own = lane(); own < kCtaN; own += kWarpSize) {
      const int col = cta_col() + own;
      shared_.columns[own] = {scales_.column_scale<e4m3>(output, tile, col),
                              scales_.bias_at<e4m3>(output, tile, col)};
    }
    cute::tma_store_wait<0>();
    for (ArrivalBarrier& barrier : shared_.staging_empty) barrier.arrive();
  }

  __device__ __forceinline__ void store(const Tile& tile) {
    for (ArrivalBarrier& barrier : shared_.staging_full) barrier.wait(phase_);
    phase_ ^= 1;
    if (!uses_tma_store(params_, tile)) return;
    if (lane() == 0) {
      cute::tma_store_fence();
      store_subtile(tile, 1);
      store_subtile(tile, 0);
      cute::tma_store_wait<1>();
    }
    __syncwarp();
    const bool releases = borrows_stage(params_, tile) && lane() < kClusterSize * kConsumerWarps;
    shared_.empty[last_stage_].arrive(lane() % kClusterSize, releases);
  }

  __device__ __forceinline__ void store_subtile(const Tile& tile, int index) const {
    TmaCoord d;
    d.move_to(params_.d, tile, tile.row + tile.m);
#pragma unroll
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const Subtile subtile(index, tile.m, consumer);
#pragma unroll
      for (int box = 0; box < kCtaN / kBoxSize; ++box) {
        if (box * kBoxSize >= subtile.cols) break;
        cute::SM90_TMA_STORE_4D::copy(d.map,
                                      &staging_box(shared_, last_stage_, index, consumer, box),
                                      d.inner + tile.col + cta_col() + subtile.col + box * kBoxSize,
                                      d.outer + tile.row + subtile.row, d.coord2, d.batch);
      }
    }
    cute::tma_store_arrive();
  }

  const Params& params_;
  const Scales& scales_;
  Fp8Storage& shared_;
  unsigned last_stage_ = kStages - 1;
  int phase_ = 0;
};

}  // namespace groupmm::sm90::fp8
