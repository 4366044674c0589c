// The kernel for small-M groups that takes any type and strides, on both vendors.
//
// Its time goes to reading weights, which no two warps share. So they need no shared memory, and
// many small CTAs keep loads in flight.
#pragma once

#include "epilogue.cuh"
#include "registry.cuh"
#include "warp_gemm.cuh"
#include "work.cuh"

namespace groupmm::small_m {

// A grid has up to this many times the CTAs that fit the chip, so that the hardware evens out
// their work. More would only spend longer on reading the offsets.
constexpr int kWaves = 4;

// A warp has `kBlockM` x `kBlockN` accumulators. It loads a k-block of `kMmaSteps` MMA k-steps
// before it waits for any of it.
template <class Input_, int kBlockM_, int kBlockN_, int kMmaSteps_, int kWarps_, int kCtasPerSm_>
struct Config {
  using Input = Input_;
  static constexpr int kBlockM = kBlockM_, kBlockN = kBlockN_, kMmaSteps = kMmaSteps_;
  static constexpr int kWarps = kWarps_, kCtasPerSm = kCtasPerSm_;
  static constexpr int kMmaK = 64 / sizeof(Input), kBlockK = kMmaSteps * kMmaK;
};

template <class Config, class Input>
__device__ __forceinline__ void multiply(const gmm_matrix& a, const Work<Input>& work,
                                         int split_bits, Partials<Config>& partial) {
  const unsigned thread = opaque(threadIdx.x), warp = thread / kWarpSize;
  const int first_col = (warp >> split_bits) * Config::kBlockN;
  if (first_col >= work.computed_n) return;
  WarpGemm<Config> gemm(Mma{thread % kWarpSize},
                        {static_cast<const Input*>(a.data), a.row_stride, a.col_stride}, work.rows,
                        work.weights.from(0, first_col),
                        min(Config::kBlockN, work.computed_n - first_col), work.tile.k);
  gemm.multiply(warp & ((1 << split_bits) - 1), 1 << split_bits);
  gemm.for_each_accumulator([&](int row, int col, float accumulator) {
    if (row < work.rows.count) partial[warp][row][col] = accumulator;
  });
}

template <class Config>
__global__ void __launch_bounds__(kWarpSize* Config::kWarps,
                                  occupancy_bound(Config::kWarps, Config::kCtasPerSm))
    gemm_kernel(GROUPMM_GRID_CONSTANT Params params) {
  alignas(16) __shared__ Partials<Config> partial;
  // Here they spare the registers. The next is looked up while other warps still store this one.
  __shared__ Work<typename Config::Input> works[2];
  pdl_wait();
  pdl_launch_dependents();  // only now, for the sake of `follows_shrink`
  // Two to this power warps share K, and the rest share N.
  const int split_bits = __ffs(Config::kBlockN * Config::kWarps) - __ffs(params.tile_cols);
  unsigned m_tile = 0, across = blockIdx.x;
  for (unsigned turn = 0;; ++turn, across += gridDim.x) {
    m_tile += across / params.tiles_n;
    across %= params.tiles_n;
    const NTile n_tile(params, across);
    auto& work = works[turn % 2];
    scan_for<Config>(params.groups, m_tile, turn == 0, [&](MTile found) {
      work.tile.group = -1;
      if (found.group < 0) return;
      work = look_up<Config>(params, found, n_tile,
                             adapter_of<typename Config::Input>(params, found.group, n_tile));
    });
    __syncthreads();
    if (work.tile.group < 0) return;
    if (work.tile.n == 0) continue;
    const FusedOutput& fused = params.outputs[n_tile.output];
    multiply<Config>(fused.a, work, split_bits, partial);
    __syncthreads();
    Epilogue<Config>{fused.output, work.tile,  work.rows, work.computed_n,
                     split_bits,   work.scale, partial}
        .store();
  }
}

// How many warps share K. It follows from K alone, so a row's bits do not depend on the other rows.
template <class Config>
int splits_for(const gmm_gemm& gemm) {
  int k = 0, splits = 1;
  for (const gmm_gemm* output = &gemm; output; output = output->next_output) {
    k = std::max(k, output->shape.k);
  }
  while (splits < Config::kWarps && k >= 4 * Config::kBlockK * splits) splits *= 2;
  return splits;
}

template <class Config>
void launch(const Job& job) {
  const int splits = splits_for<Config>(job.gemm());
  const int64_t most_ctas = job.resident_ctas(Config::kCtasPerSm * kWaves);
  for_each_launch(job, Config::kBlockN * Config::kWarps / splits, [&](const Params& params) {
    const unsigned ctas = std::min(params.tiles(), most_ctas);
    enqueue(job, gemm_kernel<Config>, {ctas, Config::kWarps * kWarpSize}, params);
  });
}

// Any instance takes any strides, but is fast only with those that a tuned one asks for.
template <class Config>
Kernel instance(const std::string& prefix, unsigned macs_per_cycle, bool is_tuned) {
  using Input = typename Config::Input;
  const gmm_shape tile{Config::kBlockM, Config::kBlockN, Config::kBlockK};
  const std::string size = std::to_string(tile.m) + "x" + std::to_string(tile.n);
  Kernel kernel = describe_gemm<Input>(prefix + name_of<Input>() + "_small_m_" + size, tile,
                                       is_tuned ? macs_per_cycle : macs_per_cycle / 8);
  kernel.outputs = kDtypeSet<Input, f32>;
  kernel.features = GMM_TAKES_RAGGED_ROWS | GMM_TAKES_SEGMENTS | GMM_TAKES_OPERAND_LISTS |
                    GMM_TAKES_ALPHA | GMM_TAKES_ACCUMULATE;
  kernel.trims_rows = true;
  if (is_tuned) {
    kernel.is_tuned = true;
    kernel.alignment_bytes = kVectorBytes;
    kernel.a = {GMM_ROW_MAJOR, kVectorBytes / sizeof(Input)};
    kernel.b = {GMM_STRIDED, kVectorBytes / sizeof(Input)};
  }
  kernel.launch = launch<Config>;
  kernel.preload = [] {
    preload(gemm_kernel<Config>);
    preload_grouping();
  };
  return kernel;
}

}  // namespace groupmm::small_m
