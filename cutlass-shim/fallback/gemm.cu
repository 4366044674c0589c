// The kernel of last resort, for sm80 and later: any strides and alignment.
#include "engine.cuh"
#include "scales.cuh"
#include "setup.cuh"
#include "tile_iterator.cuh"

namespace groupmm::fallback {

struct Params {
  TileScheduler tiles;
  Operand a, b;
  Output output;
  Scales scales;  // only for FP8
};

// Scales one block of depth's sums, moves them to `sums`, and leaves zeros.
template <class ThreadMma, class Sums>
__device__ __forceinline__ void promote(const Scales& scales, const groupmm::Tile& tile, int block,
                                        const ThreadMma& mma, Sums& partial, Sums& sums) {
  const Matrix<const float> of_rows = scales.of_a(tile).from(0, block);
  const float of_b = scales.of_b_block(tile, block, 0);
  const auto places = places_of(mma);
#pragma unroll
  for (int i = 0; i < size(sums); ++i) {
    const float scale = of_rows(min(int(get<0>(places(i))), tile.m - 1), 0) * of_b;
    sums(i) = fmaf(scale, partial(i), sums(i));
  }
  clear(partial);
}

template <class Input, class ThreadMma, class Sums>
__device__ __forceinline__ void store(const Params& params, const groupmm::Tile& tile,
                                      const ThreadMma& mma, const Sums& sums) {
  __shared__ float scales[kSize], biases[kSize];
  const Output& output = params.output;
  if (const int col = threadIdx.x; col < kSize) {
    scales[col] = params.scales.column_scale<Input>(output, tile, col);
    biases[col] = params.scales.bias_at<Input>(output, tile, col);
  }
  __syncthreads();
  const auto places = places_of(mma);
  const int rows = tile.m, cols = tile.n;
  params.scales.visit<Input>(output, tile, [&](auto d) {
#pragma unroll
    for (int i = 0; i < size(sums); ++i) {
      const int row = get<0>(places(i)), col = get<1>(places(i));
      if (row >= rows || col >= cols) continue;
      output.put(d(row, col), fmaf(scales[col], sums(i), biases[col]));
    }
  });
}

template <class Math, class Input, int kDepth>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Params params) {
  using Slab = typename Engine<Math, kDepth>::Slab;
  using Loader = TileIterator<Input, kSize, kDepth, kThreads>;
  __shared__ array_aligned<Math, cosize_v<Slab>> a_slabs[2], b_slabs[2];
  const auto slab = [](auto& memory) { return make_tensor(make_smem_ptr(memory.data()), Slab{}); };
  const typename Engine<Math, kDepth>::Mma tiled_mma;
  const auto mma = tiled_mma.get_slice(threadIdx.x);

  pdl_wait();
  for_each_tile(params.tiles, [&](const groupmm::Tile& tile) {
    auto sums = partition_fragment_C(tiled_mma, Shape<Int<kSize>, Int<kSize>>{});
    clear(sums);
    if (tile.k > 0) {
      Loader a(params.a.of<const Input>(tile).from(tile.row, 0), tile.m);
      Loader b(params.b.of<const Input>(tile).transposed().from(tile.col, 0), tile.n);
      auto partial = sums;
      int summed = 0;
      const auto add = [&](auto a_slab, auto b_slab) {
        multiply<kIsFp8<Input>>(mma, a_slab, b_slab, kIsFp8<Input> ? partial : sums);
        summed += kDepth;
        if (kIsFp8<Input> && (summed % GMM_BLOCK == 0 || summed >= tile.k)) {
          promote(params.scales, tile, (summed - 1) / GMM_BLOCK, mma, partial, sums);
        }
      };
      run_mainloop(
          a, b, tile.k, [&](int side) { return slab(a_slabs[side]); },
          [&](int side) { return slab(b_slabs[side]); }, add);
    }
    store<Input>(params, tile, mma, sums);
  });
}

}  // namespace groupmm::fallback

namespace groupmm {

template <class Math, class Input, int kBlockK>
void FallbackGemm<Math, Input, kBlockK>::launch(const Job& job) {
  const Raggedness ragged = raggedness(job.launch.form);
  Setup setup(job);
  fallback::Params params{};
  params.a = setup.operand(job.launch.a, ragged.a);
  params.b = setup.operand(job.launch.b, ragged.b);
  params.output = setup.output();
  if (kIsFp8<Input>) params.scales = Scales::of(job.launch);
  params.tiles = setup.finish({kTileSize, kTileSize, kTileSize});
  enqueue(job, fallback::gemm_kernel<Math, Input, kBlockK>,
          {job.resident_ctas(1), fallback::kThreads}, params);
}

template <class Math, class Input, int kBlockK>
void FallbackGemm<Math, Input, kBlockK>::preload() {
  groupmm::preload(fallback::gemm_kernel<Math, Input, kBlockK>);
}

#define GROUPMM_GENERAL(math, input, depth, rate) template struct FallbackGemm<math, input, depth>;
#define GROUPMM_GENERAL_FP8(input, name, depth, rate) \
  template struct FallbackGemm<bf16, input, depth>;
#include "../kernels.def"

}  // namespace groupmm
