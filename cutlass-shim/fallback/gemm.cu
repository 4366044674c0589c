// The kernel of last resort, for sm80 and later: any strides and alignment.
#include "engine.cuh"
#include "scales.cuh"
#include "tile_iterator.cuh"

namespace groupmm::fallback {
namespace {

struct Params {
  TileScheduler tiles;
  Operand a, b;
  Output output;
  Scales scales;  // only for FP8
};

// Adds the partial accumulators of one scale block along K to `accumulators`, scaled, and zeroes
// them.
template <class ThreadMma, class Accumulators>
__device__ __forceinline__ void promote(const Scales& scales, const groupmm::Tile& tile, int block,
                                        const ThreadMma& mma, Accumulators& partial,
                                        Accumulators& accumulators) {
  // The main loop's barrier lies between the reads of one call and the writes of the next.
  __shared__ float of_cols[kSize];
  if (const int col = threadIdx.x; col < kSize) of_cols[col] = scales.of_b_block(tile, block, col);
  __syncthreads();
  const Matrix<const float> of_rows = scales.of_a(tile).from(0, block);
  const auto places = places_of(mma);
#pragma unroll
  for (int i = 0; i < size(accumulators); ++i) {
    const int row = get<0>(places(i)), col = get<1>(places(i));
    const float scale = of_rows(min(row, tile.m - 1), 0) * of_cols[col];
    accumulators(i) = fmaf(scale, partial(i), accumulators(i));
  }
  clear(partial);
}

template <class Input, class ThreadMma, class Accumulators>
__device__ __forceinline__ void store(const Params& params, const groupmm::Tile& tile,
                                      const ThreadMma& mma, const Accumulators& accumulators) {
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
    for (int i = 0; i < size(accumulators); ++i) {
      const int row = get<0>(places(i)), col = get<1>(places(i));
      if (row >= rows || col >= cols) continue;
      output.put(d(row, col), fmaf(scales[col], accumulators(i), biases[col]));
    }
  });
}

template <class Math, class Input, int kBlockK>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Params params) {
  using SmemTile = typename Engine<Math, kBlockK>::SmemTile;
  using Iterator = TileIterator<Input, kSize, kBlockK, kThreads>;
  __shared__ array_aligned<Math, cosize_v<SmemTile>> a_stages[2], b_stages[2];
  const auto smem_tile = [](auto& memory) {
    return make_tensor(make_smem_ptr(memory.data()), SmemTile{});
  };
  const typename Engine<Math, kBlockK>::Mma tiled_mma;
  const auto mma = tiled_mma.get_slice(threadIdx.x);

  pdl_wait();
  for_each_tile(params.tiles, [&](const groupmm::Tile& tile) {
    auto accumulators = partition_fragment_C(tiled_mma, Shape<Int<kSize>, Int<kSize>>{});
    clear(accumulators);
    if (tile.k > 0) {
      Iterator a(params.a.of<const Input>(tile).from(tile.row, 0), tile.m);
      Iterator b(params.b.of<const Input>(tile).transposed().from(tile.col, 0), tile.n);
      auto partial = accumulators;
      int k_done = 0;
      const auto add = [&](auto smem_a, auto smem_b) {
        multiply<kIsFp8<Input>>(mma, smem_a, smem_b, kIsFp8<Input> ? partial : accumulators);
        k_done += kBlockK;
        const int block_k = params.scales.block_k;
        if (kIsFp8<Input> && ((k_done & (block_k - 1)) == 0 || k_done >= tile.k)) {
          promote(params.scales, tile, (k_done - 1) / block_k, mma, partial, accumulators);
        }
      };
      run_mainloop(
          a, b, tile.k, [&](int stage) { return smem_tile(a_stages[stage]); },
          [&](int stage) { return smem_tile(b_stages[stage]); }, add);
    }
    store<Input>(params, tile, mma, accumulators);
  });
}

template <class Math, class Input, int kBlockK>
void launch(const Job& job) {
  const gmm_gemm& given = job.gemm();
  const Raggedness ragged = raggedness(given.form);
  Setup setup(job);
  Params params{};
  params.a = setup.operand(given.a, ragged.a);
  params.b = setup.operand(given.b, ragged.b);
  params.output = setup.output();
  if (kIsFp8<Input>) params.scales = Scales::of(given);
  params.tiles = setup.finish({kSize, kSize, kSize});
  enqueue(job, gemm_kernel<Math, Input, kBlockK>, {job.resident_ctas(1), kThreads}, params);
}

template <class Math, class Input, int kBlockK>
Kernel instance(unsigned macs_per_cycle) {
  const gmm_shape tile{kSize, kSize, kBlockK};
  Kernel kernel = describe_gemm<Input>(
      "fallback_" + name_of_math<Math, Input>() + "_" + name_of(tile), tile, macs_per_cycle);
  kernel.features = GMM_TAKES_OPERAND_LISTS | kLinearEpilogue;
  if constexpr (kIsFp8<Input>) {
    kernel.inputs = all_scaled_formats(kDtypeOf<Input>);
    kernel.features |= kAnyColumnScales | GMM_TAKES_ANY_BLOCK_COLS;
    kernel.outputs = kDtypeSet<bf16, f16, f32>;
    kernel.features |= GMM_TAKES_RAGGED_ROWS;
    kernel.upcasts = true;
  } else {
    kernel.outputs = kDtypeSet<Input, f32>;
    kernel.features |= kAllForms | GMM_TAKES_SPLIT_K;
  }
  kernel.uses_tf32 = std::is_same_v<Math, tf32>;
  kernel.launch = launch<Math, Input, kBlockK>;
  kernel.preload = [] { preload(gemm_kernel<Math, Input, kBlockK>); };
  return kernel;
}

std::vector<Kernel> kernels(unsigned) {
  // The type that it multiplies, the input's type and K; then multiply-adds per cycle.
  return {
      instance<bf16, bf16, 32>(256), instance<f16, f16, 32>(256),
      instance<tf32, f32, 16>(160),  instance<f32, f32, 16>(80),
      instance<bf16, e4m3, 32>(200), instance<bf16, e4m3_fnuz, 32>(200),
  };
}

const Registration registration({.order = 50, .run_on_hardware = {90}, .kernels = kernels});

}  // namespace
}  // namespace groupmm::fallback
