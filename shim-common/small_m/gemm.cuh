// The kernel for short groups that takes any type and strides, on both vendors.
//
// Its time goes to reading weights, which no two warps share. So they need no shared memory, and
// many small blocks keep loads in flight.
#pragma once

#include "epilogue.cuh"
#include "families.cuh"
#include "warp_gemm.cuh"
#include "work.cuh"

namespace groupmm::small_m {

// A grid has up to this many times the blocks that fit the chip, so that the hardware evens out
// their work. More would only spend longer on reading the offsets.
constexpr int kWaves = 4;

template <class Config, class Input>
__device__ __forceinline__ void multiply(const gmm_matrix& a, const Work<Input>& work,
                                         int split_bits, PartialSums<Config>& partial) {
  const unsigned thread = opaque(threadIdx.x), warp = thread / kWarpSize;
  const int first_col = (warp >> split_bits) * Config::kBlockN;
  if (first_col >= work.computed_n) return;
  WarpProduct<Config> product(Mma{thread % kWarpSize},
                              {static_cast<const Input*>(a.data), a.row_stride, a.col_stride},
                              work.rows, work.weights.from(0, first_col),
                              min(Config::kBlockN, work.computed_n - first_col), work.tile.k);
  product.multiply(warp & ((1 << split_bits) - 1), 1 << split_bits);
  product.for_each_sum([&](int row, int col, float sum) {
    if (row < work.rows.count) partial[warp][row][col] = sum;
  });
}

template <class Config>
__global__ void __launch_bounds__(kWarpSize* Config::kWarps,
                                  occupancy_bound(Config::kWarps, Config::kCtasPerSm))
    gemm_kernel(GROUPMM_IN_PLACE Params params) {
  alignas(16) __shared__ PartialSums<Config> partial;
  // Here they spare the registers. The next is looked up while other warps still store this one.
  __shared__ Work<typename Config::Input> works[2];
  pdl_wait();
  pdl_launch_dependents();  // only now, for the sake of `follows_shrink`
  // Two to this power warps share the depth, and the rest the columns.
  const int split_bits = __ffs(Config::kBlockN * Config::kWarps) - __ffs(params.tile_cols);
  unsigned strip = 0, across = blockIdx.x;
  for (unsigned turn = 0;; ++turn, across += gridDim.x) {
    strip += across / params.tiles_across;
    across %= params.tiles_across;
    const NTile column(params, across);
    auto& work = works[turn % 2];
    scan_for<Config>(params.groups, strip, turn == 0, [&](MTile found) {
      work.tile.group = -1;
      if (found.group < 0) return;
      work = look_up<Config>(params, found, column,
                             adapter_of<typename Config::Input>(params, found.group, column));
    });
    __syncthreads();
    if (work.tile.group < 0) return;
    if (work.tile.n == 0) continue;
    const FusedOutput& slice = params.outputs[column.output];
    multiply<Config>(slice.a, work, split_bits, partial);
    __syncthreads();
    Epilogue<Config>{slice.output, work.tile,  work.rows, work.computed_n,
                     split_bits,   work.scale, partial}
        .store();
  }
}

// It follows from the depth alone, so a row's bits do not depend on the other rows.
template <class Config>
int splits_for(const gmm_launch& launch) {
  int depth = 0, splits = 1;
  for (const gmm_launch* slice = &launch; slice; slice = slice->next_slice) {
    depth = std::max(depth, slice->shape.k);
  }
  while (splits < Config::kWarps && depth >= 4 * WarpProduct<Config>::kRoundDepth * splits)
    splits *= 2;
  return splits;
}

}  // namespace groupmm::small_m

namespace groupmm {

template <class Input, int kBlockM, int kBlockN, int kSteps, int kWarps, int kCtasPerSm>
void SmallMGemm<Input, kBlockM, kBlockN, kSteps, kWarps, kCtasPerSm>::launch(const Job& job) {
  using namespace small_m;
  const int splits = splits_for<SmallMGemm>(job.launch);
  const int64_t most_blocks = job.resident_ctas(kCtasPerSm * kWaves);
  for_each_launch(job, kBlockN * kWarps / splits, [&](const Params& params) {
    const unsigned blocks = std::min(params.tiles(), most_blocks);
    enqueue(job, gemm_kernel<SmallMGemm>, {blocks, kWarps * kWarpSize}, params);
  });
}

template <class Input, int kBlockM, int kBlockN, int kSteps, int kWarps, int kCtasPerSm>
void SmallMGemm<Input, kBlockM, kBlockN, kSteps, kWarps, kCtasPerSm>::preload() {
  groupmm::preload(small_m::gemm_kernel<SmallMGemm>);
  small_m::preload_grouping();
}

}  // namespace groupmm
