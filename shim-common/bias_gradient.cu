// The bias gradient: the sum of each group's rows. One CTA owns an output element, so the order of
// the sum is fixed.
#include "registry.cuh"

namespace groupmm {
namespace {

constexpr int kBlockN = 64;
constexpr int kRowSlices = 8, kLoadsInFlight = 16;
constexpr int kThreads = kBlockN * kRowSlices, kCtasPerSm = 2;

struct Params {
  TileScheduler tiles;
  Operand rows;
  Output output;
};

// Rows `row_slice`, `row_slice + kRowSlices` and so on, of the matrix's first column.
template <class Input>
__device__ float sum_slice(Matrix<const Input> column, int rows, int row_slice) {
  float total = 0;
  for (int first = row_slice; first < rows; first += kRowSlices * kLoadsInFlight) {
    Input loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int row = first + i * kRowSlices;
      loaded[i] = row < rows ? column(row, 0) : Input(0.f);
    }
    float batch = 0;
#pragma unroll
    for (const Input value : loaded) batch += upcast(value);
    total += batch;
  }
  return total;
}

template <class Input>
__global__ void __launch_bounds__(kThreads, kCtasPerSm)
    bias_gradient_kernel(GROUPMM_GRID_CONSTANT Params params) {
  __shared__ float partial[kRowSlices][kBlockN];
  const int col = threadIdx.x % kBlockN, row_slice = threadIdx.x / kBlockN;
  const Output& output = params.output;
  pdl_wait();
  for_each_tile(params.tiles, [&](const Tile& tile) {
    if (col < tile.n) {
      const auto column = params.rows.of<const Input>(tile).from(0, tile.col + col);
      partial[row_slice][col] = sum_slice(column, tile.k, row_slice);
    }
    __syncthreads();
    if (row_slice > 0 || col >= tile.n) return;
    float total = 0;
    for (int i = 0; i < kRowSlices; ++i) total += partial[i][col];
    const float value = fmaf(output.scale(tile), total, output.bias_at<Input>(tile, col));
    output.visit<Input>(tile, [&](auto d) { output.put(d(0, col), value); });
  });
}

template <class Input>
void launch(const Job& job) {
  Setup setup(job);
  Params params{};
  params.rows = setup.operand(job.gemm().b, raggedness(job.gemm().form).b);
  params.output = setup.output();
  params.tiles = setup.finish({1, kBlockN, 1});
  enqueue(job, bias_gradient_kernel<Input>, {job.resident_ctas(kCtasPerSm), kThreads}, params);
}

template <class Input>
Kernel instance() {
  Kernel kernel = describe_gemm<Input>("bias_gradient_" + name_of<Input>(), {1, kBlockN, 1}, 1);
  kernel.operation = GMM_BIAS_GRADIENT;
  kernel.outputs = kDtypeSet<Input, f32>;
  kernel.features = GMM_TAKES_RAGGED_K | GMM_TAKES_BATCHED | GMM_TAKES_LIST |
                    GMM_TAKES_OPERAND_LISTS | GMM_TAKES_SPLIT_K | kLinearEpilogue;
  kernel.launch = launch<Input>;
  kernel.preload = [] { preload(bias_gradient_kernel<Input>); };
  return kernel;
}

std::vector<Kernel> kernels(unsigned) {
  return {instance<bf16>(), instance<f16>(), instance<f32>()};
}

const Registration registration({.order = 60,
                                 .run_on_hardware = {90},
                                 .interpreted = {0x90a, 0x942, 0x950},
                                 .kernels = kernels});

}  // namespace
}  // namespace groupmm
