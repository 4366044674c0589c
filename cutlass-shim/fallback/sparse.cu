// Block-sparse products at any strides and alignment, for sm80 and later.
#include "../sparse_scheduler.cuh"
#include "engine.cuh"
#include "sparse/gather_iterator.cuh"
#include "tile_scheduler.cuh"

namespace groupmm::fallback {

struct SparseParams {
  sparse::TileScheduler source;
  sparse::Operands factors;
  Output output;
};

template <class Input, class ThreadMma, class Sums>
__device__ __forceinline__ void store(const SparseParams& params, const groupmm::Tile& tile,
                                      const ThreadMma& mma, const Sums& sums) {
  __shared__ void* columns[kSize];
  const Output& output = params.output;
  if (const int col = threadIdx.x; col < tile.n) {
    output.visit<Input>(params.source.tiles.for_output(tile, col),
                        [&](auto d) { columns[col] = &d(0, col); });
  }
  __syncthreads();
  const auto places = places_of(mma);
  const int rows = tile.m, cols = tile.n;
  const float scale = output.scale(tile);
  output.visit<Input>(tile, [&](auto d) {
#pragma unroll
    for (int i = 0; i < size(sums); ++i) {
      const int row = get<0>(places(i)), col = get<1>(places(i));
      if (row >= rows || col >= cols) continue;
      d.data = static_cast<decltype(d.data)>(columns[col]);
      output.put(d(row, 0), scale * sums(i));
    }
  });
}

template <class Math, class Input>
__global__ void __launch_bounds__(kThreads, 1) sparse_kernel(GROUPMM_IN_PLACE SparseParams params) {
  using Parts = Engine<Math, sparse::kGatherK>;
  using Slab = typename Parts::Slab;
  using Loader = sparse::GatherIterator<Input, kSize, kThreads>;
  __shared__ array_aligned<Math, cosize_v<Slab>> a_slabs[2], b_slabs[2];
  const auto slab = [](auto& memory) { return make_tensor(make_smem_ptr(memory.data()), Slab{}); };
  const typename Parts::Mma tiled_mma;
  const auto mma = tiled_mma.get_slice(threadIdx.x);

  pdl_wait();
  for_each_tile(params.source, [&](const groupmm::Tile& tile) {
    auto sums = partition_fragment_C(tiled_mma, Shape<Int<kSize>, Int<kSize>>{});
    clear(sums);
    if (tile.k > 0) {
      Loader a = Loader::of_a(params.source.tiles, params.factors.a, tile);
      Loader b = Loader::of_b(params.source.tiles, params.factors.b, tile);
      run_mainloop(
          a, b, tile.k, [&](int side) { return slab(a_slabs[side]); },
          [&](int side) { return slab(b_slabs[side]); },
          [&](auto a_slab, auto b_slab) { multiply<false>(mma, a_slab, b_slab, sums); });
    }
    store<Input>(params, tile, mma, sums);
  });
}

}  // namespace groupmm::fallback

namespace groupmm {

template <class Math, class Input>
void FallbackSparse<Math, Input>::launch(const Job& job) {
  const fallback::SparseParams params{sparse::TileScheduler::open(job, fallback::kSize),
                                      sparse::Operands::of(job.launch),
                                      sparse::output_of(job.launch)};
  enqueue(job, fallback::sparse_kernel<Math, Input>, {job.resident_ctas(1), fallback::kThreads},
          params);
}

template <class Math, class Input>
void FallbackSparse<Math, Input>::preload() {
  groupmm::preload(fallback::sparse_kernel<Math, Input>);
}

#define GROUPMM_GENERAL(math, input, depth, rate) template struct FallbackSparse<math, input>;
#include "../kernels.def"

}  // namespace groupmm
