// Sums each group's rows. One block owns an output element, so the order of the sum is fixed.
#include "families.cuh"
#include "setup.cuh"

namespace groupmm {
namespace {

constexpr int kCols = 64;
constexpr int kRowLanes = 8, kLoadsInFlight = 16;
constexpr int kThreads = kCols * kRowLanes, kCtasPerSm = 2;

struct SumParams {
  TileScheduler tiles;
  Operand rows;
  Output output;
};

// Rows `row_lane`, `row_lane + kRowLanes` and so on, of the matrix's first column.
template <class Input>
__device__ float sum_lane(Matrix<const Input> column, int rows, int row_lane) {
  float total = 0;
  for (int first = row_lane; first < rows; first += kRowLanes * kLoadsInFlight) {
    Input loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int row = first + i * kRowLanes;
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
    bias_gradient_kernel(GROUPMM_IN_PLACE SumParams params) {
  __shared__ float partial[kRowLanes][kCols];
  const int col = threadIdx.x % kCols, row_lane = threadIdx.x / kCols;
  const Output& output = params.output;
  pdl_wait();
  for_each_tile(params.tiles, [&](const Tile& tile) {
    if (col < tile.n) {
      const auto column = params.rows.of<const Input>(tile).from(0, tile.col + col);
      partial[row_lane][col] = sum_lane(column, tile.k, row_lane);
    }
    __syncthreads();
    if (row_lane > 0 || col >= tile.n) return;
    float total = 0;
    for (int i = 0; i < kRowLanes; ++i) total += partial[i][col];
    const float value = fmaf(output.scale(tile), total, output.bias_at<Input>(tile, col));
    output.visit<Input>(tile, [&](auto d) { output.put(d(0, col), value); });
  });
}

template <class Input>
void launch(const Job& job) {
  Setup setup(job);
  SumParams params{};
  params.rows = setup.operand(job.launch.b, raggedness(job.launch.form).b);
  params.output = setup.output();
  params.tiles = setup.finish({1, kCols, 1});
  enqueue(job, bias_gradient_kernel<Input>, {job.resident_ctas(kCtasPerSm), kThreads}, params);
}

template <class Input>
Listing list(const char* name) {
  gmm_kernel kernel = describe_product<Input>(name, {1, kCols, 1}, 1);
  kernel.operation = GMM_COLUMN_SUMS;
  return {kernel, {launch<Input>, [] { preload(bias_gradient_kernel<Input>); }}};
}

}  // namespace

std::vector<Listing> list_bias_gradient() {
  return {list<bf16>("bias_gradient_bf16"), list<f16>("bias_gradient_f16"),
          list<f32>("bias_gradient_f32")};
}

}  // namespace groupmm
