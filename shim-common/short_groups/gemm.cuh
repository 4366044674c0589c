// The kernel for short groups that takes any type and strides, on both vendors.
//
// Its time goes to reading weights, which no two warps share. So they need no shared memory, and
// many small blocks keep loads in flight.
#pragma once

#include "epilogue.cuh"
#include "families.cuh"
#include "product.cuh"
#include "work.cuh"

namespace groupmm::short_groups {

// A grid has up to this many times the blocks that fit the chip, so that the hardware evens out
// their work. More would only spend longer on reading the offsets.
constexpr int kWaves = 4;

template <class Row, class Input>
__device__ __forceinline__ void multiply(const gmm_matrix& a, const Work<Input>& work,
                                         int split_bits, PartialSums<Row>& partial) {
  const unsigned thread = opaque(threadIdx.x), warp = thread / kWarpSize;
  const int first_col = (warp >> split_bits) * Row::kCols;
  if (first_col >= work.summed_cols) return;
  WarpProduct<Row> product(Mma{thread % kWarpSize},
                           {static_cast<const Input*>(a.data), a.row_stride, a.col_stride},
                           work.rows, work.weights.from(0, first_col),
                           min(Row::kCols, work.summed_cols - first_col), work.tile.depth);
  product.multiply(warp & ((1 << split_bits) - 1), 1 << split_bits);
  product.for_each_sum([&](int row, int col, float sum) {
    if (row < work.rows.count) partial[warp][row][col] = sum;
  });
}

template <class Row>
__global__ void __launch_bounds__(kWarpSize* Row::kWarps,
                                  occupancy_bound(Row::kWarps, Row::kBlocksPerSm))
    gemm_kernel(GROUPMM_IN_PLACE Params params) {
  alignas(16) __shared__ PartialSums<Row> partial;
  // Here they spare the registers. The next is looked up while other warps still store this one.
  __shared__ Work<typename Row::Input> works[2];
  await_previous_kernel();
  admit_next_kernel();  // only now, for the sake of `follows_shrink`
  // Two to this power warps share the depth, and the rest the columns.
  const int split_bits = __ffs(Row::kCols * Row::kWarps) - __ffs(params.tile_cols);
  unsigned strip = 0, across = blockIdx.x;
  for (unsigned turn = 0;; ++turn, across += gridDim.x) {
    strip += across / params.tiles_across;
    across %= params.tiles_across;
    const Column column(params, across);
    auto& work = works[turn % 2];
    scan_for<Row>(params.groups, strip, turn == 0, [&](Strip found) {
      work.tile.group = -1;
      if (found.group < 0) return;
      work = look_up<Row>(params, found, column,
                          adapter_of<typename Row::Input>(params, found.group, column));
    });
    __syncthreads();
    if (work.tile.group < 0) return;
    if (work.tile.cols == 0) continue;
    const Slice& slice = params.slices[column.slice];
    multiply<Row>(slice.a, work, split_bits, partial);
    __syncthreads();
    Epilogue<Row>{slice.output, work.tile,  work.rows, work.summed_cols,
                  split_bits,   work.scale, partial}
        .store();
  }
}

// It follows from the depth alone, so a row's bits do not depend on the other rows.
template <class Row>
int splits_for(const gmm_launch& launch) {
  int depth = 0, splits = 1;
  for (const gmm_launch* slice = &launch; slice; slice = slice->next_slice) {
    depth = std::max(depth, slice->shape.k);
  }
  while (splits < Row::kWarps && depth >= 4 * WarpProduct<Row>::kRoundDepth * splits) splits *= 2;
  return splits;
}

}  // namespace groupmm::short_groups

namespace groupmm {

template <class Input, int kRows, int kCols, int kSteps, int kWarps, int kBlocksPerSm>
void ShortGroups<Input, kRows, kCols, kSteps, kWarps, kBlocksPerSm>::launch(const Job& job) {
  using namespace short_groups;
  const int splits = splits_for<ShortGroups>(job.launch);
  const int64_t most_blocks = job.resident_blocks(kBlocksPerSm * kWaves);
  for_each_launch(job, kCols * kWarps / splits, [&](const Params& params) {
    const unsigned blocks = std::min(params.tiles(), most_blocks);
    enqueue(job, gemm_kernel<ShortGroups>, {blocks, kWarps * kWarpSize}, params);
  });
}

template <class Input, int kRows, int kCols, int kSteps, int kWarps, int kBlocksPerSm>
void ShortGroups<Input, kRows, kCols, kSteps, kWarps, kBlocksPerSm>::preload() {
  groupmm::preload(short_groups::gemm_kernel<ShortGroups>);
  short_groups::preload_grouping();
}

}  // namespace groupmm
