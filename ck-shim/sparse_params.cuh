// The parameters and the tile loop that the block-sparse kernels share.
#pragma once

#include "gemm_params.cuh"
#include "sparse/gather_iterator.cuh"

namespace groupmm {

struct SparseParams {
  sparse::Tiles tiles;
  sparse::Operands operands;
  Output output;
  TileOrder order;

  static SparseParams of(const Job& job) {
    return {sparse::Tiles::of(job), sparse::Operands::of(job.gemm()), sparse::output_of(job.gemm()),
            TileOrder::of(job)};
  }
};

// All threads of the CTA call `work` for each of its tiles. If it takes a tile by reference, the
// compiler leaves part of that in scratch memory.
template <class Work>
__device__ __forceinline__ void for_each_sparse_tile(Work work) {
  const SparseParams& params = reread_params<SparseParams>();
  const int64_t per_batch = uniform(params.tiles.per_batch());
  params.order.for_each(per_batch * params.tiles.sparsity.batches, [&](int64_t number) {
    const Tile tile = uniform(reread_params<SparseParams>().tiles.tile_at(number, per_batch));
    if (tile.n == 0) return;
    work(tile);
    __syncthreads();
  });
}

}  // namespace groupmm
