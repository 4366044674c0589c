// One warp of each block does all of the epilogue that needs no sums: it looks up the columns'
// scales and biases, and sends the rounded boxes on their way. The consumers would each spend as
// long on that as on two steps.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "../scheduler.cuh"
#include "step_scales.cuh"

namespace groupmm::sm90::fp8 {

struct Memory : Shared {
  float2 columns[kBlockCols];  // each one's scale and bias
};

// Otherwise the consumers store the tile themselves.
__device__ inline bool goes_in_boxes(const Params& params, const Tile& tile) {
  return params.d_is_mapped && tile.k > 0;
}

// `outgoing` has room for the first piece. The second takes the place of the consumer's own rows in
// the tile's last stage, which the storer then releases.
__device__ inline bool borrows_stage(const Params& params, const Tile& tile) {
  return goes_in_boxes(params, tile) && tile.m > kConsumers * kBoxSize;
}

__device__ inline Box& outgoing_box(Shared& shared, int last_slot, int piece, int consumer,
                                    int box) {
  return piece == 0 ? shared.outgoing[consumer][box]
                    : shared.stages[last_slot].a[box * kConsumers + consumer];
}

class Storer {
 public:
  __device__ Storer(const Params& params, const Scales& scales, Memory& shared)
      : params_(params), scales_(scales), shared_(shared) {}

  __device__ __forceinline__ void run() {
    TileReader tiles(params_);
    Tile tile, next;
    for (tiles.next(shared_, tile); tile.group >= 0; tile = next) {
      last_slot_ = (last_slot_ + ceil_div(tile.k, kStepDepth)) % kStages;
      const bool has_work = block_col() < tile.n;
      if (has_work) make_ready(tile);
      // The scheduler claims no further tile until this one is taken.
      tiles.next(shared_, next);
      prefetch_scales(scales_, next);
      if (has_work) send(tile);
    }
    cute::tma_store_wait<0>();  // shared memory must outlive the copy engine's reads of it
  }

 private:
  __device__ __forceinline__ void make_ready(const Tile& tile) const {
    const Output& output = params_.output;
#pragma unroll 2
    for (int own = lane(); own < kBlockCols; own += kWarpSize) {
      const int col = block_col() + own;
      shared_.columns[own] = {scales_.column_scale<e4m3>(output, tile, col),
                              scales_.bias_at<e4m3>(output, tile, col)};
    }
    cute::tma_store_wait<0>();
    for (EmptyBarrier& barrier : shared_.handed_back) barrier.arrive();
  }

  __device__ __forceinline__ void send(const Tile& tile) {
    for (EmptyBarrier& barrier : shared_.handed_over) barrier.wait(phase_);
    phase_ ^= 1;
    if (!goes_in_boxes(params_, tile)) return;
    if (lane() == 0) {
      cute::tma_store_fence();
      send_piece(tile, 1);
      send_piece(tile, 0);
      cute::tma_store_wait<1>();
    }
    __syncwarp();
    const bool stands_in = borrows_stage(params_, tile) && lane() < kClusterSize * kConsumerWarps;
    shared_.empty[last_slot_].arrive(lane() % kClusterSize, stands_in);
  }

  __device__ __forceinline__ void send_piece(const Tile& tile, int index) const {
    Cursor d;
    d.move_to(params_.d, tile, tile.row + tile.m);
#pragma unroll
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      const Piece piece(index, tile.m, consumer);
#pragma unroll
      for (int box = 0; box < kBlockCols / kBoxSize; ++box) {
        if (box * kBoxSize >= piece.cols) break;
        cute::SM90_TMA_STORE_4D::copy(d.map,
                                      &outgoing_box(shared_, last_slot_, index, consumer, box),
                                      d.inner + tile.col + block_col() + piece.col + box * kBoxSize,
                                      d.outer + tile.row + piece.row, d.wrap, d.slice);
      }
    }
    cute::tma_store_arrive();
  }

  const Params& params_;
  const Scales& scales_;
  Memory& shared_;
  unsigned last_slot_ = kStages - 1;
  int phase_ = 0;
};

}  // namespace groupmm::sm90::fp8
