// Block-sparse GEMMs at any strides and alignment, for sm80 and later.
#include "engine.cuh"
#include "sparse/gather_iterator.cuh"
#include "sparse_scheduler.cuh"
#include "tile_scheduler.cuh"

namespace groupmm::fallback {
namespace {

struct SparseParams {
  sparse::TileScheduler scheduler;
  sparse::Operands operands;
  Output output;
};

template <class Input, class ThreadMma, class Accumulators>
__device__ __forceinline__ void store(const SparseParams& params, const groupmm::Tile& tile,
                                      const ThreadMma& mma, const Accumulators& accumulators) {
  __shared__ void* columns[kSize];
  const Output& output = params.output;
  if (const int col = threadIdx.x; col < tile.n) {
    output.visit<Input>(params.scheduler.tiles.for_output(tile, col),
                        [&](auto d) { columns[col] = &d(0, col); });
  }
  __syncthreads();
  const auto places = places_of(mma);
  const int rows = tile.m, cols = tile.n;
  const float scale = output.scale(tile);
  output.visit<Input>(tile, [&](auto d) {
#pragma unroll
    for (int i = 0; i < size(accumulators); ++i) {
      const int row = get<0>(places(i)), col = get<1>(places(i));
      if (row >= rows || col >= cols) continue;
      d.data = static_cast<decltype(d.data)>(columns[col]);
      output.put(d(row, 0), scale * accumulators(i));
    }
  });
}

template <class Math, class Input>
__global__ void __launch_bounds__(kThreads, 1)
    sparse_kernel(GROUPMM_GRID_CONSTANT SparseParams params) {
  using Parts = Engine<Math, sparse::kGatherK>;
  using SmemTile = typename Parts::SmemTile;
  using Iterator = sparse::GatherIterator<Input, kSize, kThreads>;
  __shared__ array_aligned<Math, cosize_v<SmemTile>> a_stages[2], b_stages[2];
  const auto smem_tile = [](auto& memory) {
    return make_tensor(make_smem_ptr(memory.data()), SmemTile{});
  };
  const typename Parts::Mma tiled_mma;
  const auto mma = tiled_mma.get_slice(threadIdx.x);

  pdl_wait();
  for_each_tile(params.scheduler, [&](const groupmm::Tile& tile) {
    auto accumulators = partition_fragment_C(tiled_mma, Shape<Int<kSize>, Int<kSize>>{});
    clear(accumulators);
    if (tile.k > 0) {
      Iterator a = Iterator::of_a(params.scheduler.tiles, params.operands.a, tile);
      Iterator b = Iterator::of_b(params.scheduler.tiles, params.operands.b, tile);
      run_mainloop(
          a, b, tile.k, [&](int stage) { return smem_tile(a_stages[stage]); },
          [&](int stage) { return smem_tile(b_stages[stage]); },
          [&](auto smem_a, auto smem_b) { multiply<false>(mma, smem_a, smem_b, accumulators); });
    }
    store<Input>(params, tile, mma, accumulators);
  });
}

template <class Math, class Input>
void launch(const Job& job) {
  const SparseParams params{sparse::TileScheduler::open(job, kSize),
                            sparse::Operands::of(job.gemm()), sparse::output_of(job.gemm())};
  enqueue(job, sparse_kernel<Math, Input>, {job.resident_ctas(1), kThreads}, params);
}

template <class Math, class Input>
Kernel instance(unsigned macs_per_cycle) {
  const std::string name =
      "fallback_" + name_of_math<Math, Input>() + "_sparse_" + std::to_string(kSize);
  Kernel kernel = sparse::describe<Input>(name, kSize, macs_per_cycle);
  kernel.uses_tf32 = std::is_same_v<Math, tf32>;
  kernel.launch = launch<Math, Input>;
  kernel.preload = [] { preload(sparse_kernel<Math, Input>); };
  return kernel;
}

std::vector<Kernel> kernels(unsigned) {
  // The type that it multiplies and the input's type; then multiply-adds per cycle.
  return {instance<bf16, bf16>(256), instance<f16, f16>(256), instance<tf32, f32>(160),
          instance<f32, f32>(80)};
}

const Registration registration({.order = 51, .run_on_hardware = {90}, .kernels = kernels});

}  // namespace
}  // namespace groupmm::fallback
