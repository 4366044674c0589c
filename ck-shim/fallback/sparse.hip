// The fallback block-sparse GEMM, which takes any strides and alignment.
#include "../sparse_params.cuh"
#include "mainloop.cuh"

namespace groupmm::fallback {

template <class Input>
__global__ void __launch_bounds__(kThreads, 1) sparse_kernel(SparseParams) {
  using Iterator = sparse::GatherIterator<Input, kTileSize, kThreads>;
  using Store = Epilogue<Input, Waves>;
  __shared__ Shared<SmemTile<Input, sparse::kGatherK>, Store> shared;

  for_each_sparse_tile([&](const Tile tile) {
    const SparseParams& params = reread_params<SparseParams>();
    MfmaAccumulators accumulators[Waves::kMfmaTiles] = {};
    if (tile.k > 0) {
      Iterator a = Iterator::of_a(params.tiles, params.operands.a, tile);
      Iterator b = Iterator::of_b(params.tiles, params.operands.b, tile);
      shared.run(a, b, tile.k, [&](const auto& a_tile, const auto& b_tile) {
        multiply(a_tile, b_tile, accumulators);
      });
    }
    // All of a thread's vectors have the same columns, so they lie in one sparse block.
    const SparseParams& again = reread_params<SparseParams>();
    const Tile mine = again.tiles.for_output(tile, Store::my_col());
    Store::store(again.output, Scales{}, mine, accumulators, shared.sub_tile);
  });
}

template <class Input>
void launch_sparse(const Job& job) {
  enqueue(job, sparse_kernel<Input>, {job.resident_ctas(1), kThreads}, SparseParams::of(job));
}

template <class Input>
Kernel sparse_row(unsigned macs_per_cycle) {
  const std::string name = "fallback_" + name_of<Input>() + "_sparse_" + std::to_string(kTileSize);
  Kernel kernel = sparse::describe<Input>(name, kTileSize, macs_per_cycle);
  kernel.launch = launch_sparse<Input>;
  kernel.preload = [] { preload(sparse_kernel<Input>); };
  return kernel;
}

static std::vector<Kernel> kernels(unsigned /*architecture*/) {
  return {sparse_row<bf16>(128), sparse_row<f16>(128), sparse_row<f32>(64)};
}

const Registration registration({.order = 51,
                                 .interpreted = {0x90a, 0x942, 0x950},
                                 .kernels = kernels});

}  // namespace groupmm::fallback
