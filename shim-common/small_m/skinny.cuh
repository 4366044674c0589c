// The kernel for gathered rows times a few columns, as in an adapter's shrink. Its time goes to
// reading the rows, so they go from global memory straight into the MMA. A CTA's warps share K, and
// their accumulators are added in a fixed order.
#pragma once

#include "registry.cuh"
#include "small_m_mma.cuh"

namespace groupmm::skinny {

using small_m::Mma;

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize, kCtasPerSm = 3;
constexpr int kRows = 64, kCols = Mma::kSide * Mma::kColumns, kMmas = kRows / Mma::kSide;
// An MMA takes four vectors along K, and a k-block is a whole cache line of each row.
constexpr int kVectorK = kVectorBytes / sizeof(uint16_t), kMmaK = 4 * kVectorK, kSteps = 2;
constexpr int kBlockK = kSteps * kMmaK;

struct Params {
  TileScheduler tiles;
  gmm_matrix a;
  const int32_t* row_index;
  Operand b;
  Output output;
};

using Accumulators = float[kMmas][Mma::kAccumulators];

// Rows and columns past the tile's repeat its last, and meet accumulators that are not stored.
template <class Input>
__device__ __forceinline__ void multiply(const Params& params, const Tile& tile, const Mma& mma,
                                         Accumulators& acc) {
  const int32_t* const index = params.row_index + tile.start + tile.row;
  const Input *rows[kMmas], *cols[Mma::kColumns];
#pragma unroll
  for (int i = 0; i < kMmas; ++i) {
    const int row = index[min(i * Mma::kSide + mma.index(), tile.m - 1)];
    rows[i] = static_cast<const Input*>(params.a.data) + row * params.a.row_stride;
  }
  const Matrix<const Input> b = params.b.of<const Input>(tile);
#pragma unroll
  for (int i = 0; i < Mma::kColumns; ++i) {
    cols[i] = &b(0, tile.col + min(i * Mma::kSide + mma.index(), tile.n - 1));
  }
#pragma unroll 1
  for (int first = threadIdx.x / kWarpSize * kBlockK; first < tile.k; first += kWarps * kBlockK) {
    Vec128<Input> of_rows[kSteps][kMmas]{}, of_cols[kSteps][Mma::kColumns]{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int k = first + step * kMmaK + mma.quarter() * kVectorK;
#pragma unroll
      for (int i = 0; i < Mma::kColumns; ++i) {
        if (k < tile.k) small_m::load_global(cols[i] + k, of_cols[step][i].words);
      }
#pragma unroll
      for (int i = 0; i < kMmas; ++i) {
        if (k < tile.k) small_m::load_global(rows[i] + k, of_rows[step][i].words);
      }
    }
#pragma unroll
    for (int i = 0; i < kSteps * kMmas; ++i) {
      mma.add(of_cols[i / kMmas], of_rows[i / kMmas][i % kMmas], acc[i % kMmas]);
    }
  }
}

template <class Input>
__global__ void __launch_bounds__(kThreads, small_m::occupancy_bound(kWarps, kCtasPerSm))
    gemm_kernel(GROUPMM_GRID_CONSTANT Params params) {
  __shared__ float parts[kWarps][kRows][kCols];
  const Mma mma{unsigned(lane())};
  pdl_wait();
  pdl_launch_dependents();
  for_each_tile(params.tiles, [&](const Tile& tile) {
    Accumulators acc{};
    if (tile.k > 0) multiply<Input>(params, tile, mma, acc);
#pragma unroll
    for (int i = 0; i < kMmas * Mma::kAccumulators; ++i) {
      const int own = i % Mma::kAccumulators, part = i / Mma::kAccumulators;
      parts[threadIdx.x / kWarpSize][part * Mma::kSide + mma.row_index(own)]
           [Mma::column(own) * Mma::kSide + mma.weight_index(own)] = acc[part][own];
    }
    __syncthreads();
    const Output& output = params.output;
    output.visit<Input>(tile, [&](auto d) {
      const int col = threadIdx.x % kCols;
      for (int row = threadIdx.x / kCols; row < tile.m && col < tile.n; row += kThreads / kCols) {
        float sum = 0;
#pragma unroll
        for (const auto& part : parts) sum += part[row][col];
        output.put(d(row, col), output.scale(tile) * sum);
      }
    });
  });
}

template <class Input>
void launch(const Job& job) {
  const gmm_gemm& gemm = job.gemm();
  Setup setup(job);
  Params params{{}, gemm.a.first, gemm.a.row_index, setup.operand(gemm.b, Ragged::kNone)};
  params.output = setup.output();
  params.tiles = setup.finish({kRows, kCols, Mma::kSide});
  enqueue(job, gemm_kernel<Input>, {job.resident_ctas(kCtasPerSm), kThreads}, params);
}

template <class Input>
Kernel instance(const std::string& architecture, unsigned macs_per_cycle) {
  const gmm_shape tile{kRows, kCols, kBlockK};
  Kernel kernel = describe_gemm<Input>(
      architecture + "_" + name_of<Input>() + "_skinny_gather_" + name_of(tile), tile,
      macs_per_cycle);
  kernel.is_tuned = true;
  kernel.row_overhead = kCols;
  kernel.outputs = kDtypeSet<Input, f32>;
  kernel.features =
      GMM_TAKES_RAGGED_ROWS | GMM_TAKES_GATHER | GMM_TAKES_ALPHA | GMM_TAKES_OPERAND_LISTS;
  kernel.alignment_bytes = kVectorBytes;
  kernel.a = {GMM_ROW_MAJOR, kVectorK};
  kernel.b = {GMM_COLUMN_MAJOR, kVectorK};
  kernel.launch = launch<Input>;
  kernel.preload = [] { preload(gemm_kernel<Input>); };
  return kernel;
}

}  // namespace groupmm::skinny
