// Block-sparse products at any strides and alignment, on the matrix cores.
#include "engine.cuh"
#include "sparse/gather_iterator.cuh"

namespace groupmm::fallback {

struct SparseParams {
  sparse::Tiles tiles;
  sparse::Operands factors;
  Output output;
};

template <class Input>
__global__ void __launch_bounds__(kThreads, 1) sparse_kernel(SparseParams) {
  using Loader = sparse::GatherIterator<Input, kSize, kThreads>;
  using Stores = Epilogue<Input, Waves>;
  __shared__ Shared<Slab<Input, sparse::kGatherK>, Stores> shared;

  const int64_t per_batch = reread_params<SparseParams>().tiles.per_batch();
  const int64_t count = per_batch * reread_params<SparseParams>().tiles.sparsity.batches;
  for (int64_t index = blockIdx.x; index < count; index += gridDim.x) {
    const SparseParams& params = reread_params<SparseParams>();
    const Tile tile = params.tiles.tile_at(index, per_batch);
    if (tile.n == 0) continue;
    BlockSums sums[Waves::kBlocks] = {};
    if (tile.k > 0) {
      Loader a = Loader::of_a(params.tiles, params.factors.a, tile);
      Loader b = Loader::of_b(params.tiles, params.factors.b, tile);
      shared.stream(a, b, tile.k, [&](const auto& a_slab, const auto& b_slab) {
        multiply(a_slab, b_slab, sums);
      });
    }
    // A thread stores one run of columns, which lies in one block.
    const SparseParams& again = reread_params<SparseParams>();
    const Tile mine = again.tiles.for_output(tile, Stores::my_col());
    Stores::store(again.output, Scales{}, mine, sums, shared.strip);
    __syncthreads();
  }
}

}  // namespace groupmm::fallback

namespace groupmm {

template <class Input>
void FallbackSparse<Input>::launch(const Job& job) {
  const fallback::SparseParams params{sparse::Tiles::of(job), sparse::Operands::of(job.launch),
                                      sparse::output_of(job.launch)};
  enqueue(job, fallback::sparse_kernel<Input>, {job.resident_ctas(1), kThreads}, params);
}

template <class Input>
void FallbackSparse<Input>::preload() {
  groupmm::preload(fallback::sparse_kernel<Input>);
}

#define GROUPMM_SPARSE(type, rate) template struct FallbackSparse<type>;
#include "../kernels.def"

}  // namespace groupmm
