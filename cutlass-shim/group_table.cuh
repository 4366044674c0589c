// The kernel that fills a `TileSource`. It is the only reader of the caller's offsets, so nothing
// after it can be led outside a tensor. Included by `setup.cu` alone, as it defines the flag.
#pragma once

#include "launch.cuh"
#include "tile_source.cuh"

namespace groupmm {

constexpr int kTableThreads = 1024;

// Sticky, and part of the module so that it needs no allocation.
__device__ unsigned saw_bad_offsets;

struct TableRecipe {
  TileSource source;
  gmm_form form;
  int groups;
  gmm_shape shape;
  const gmm_shape* shapes;
  gmm_offsets offsets;
  bool writes_tail, writes_empty_sums;
};

struct Sum {
  __device__ int64_t operator()(int64_t a, int64_t b) const { return a + b; }
};

struct Maximum {
  __device__ int64_t operator()(int64_t a, int64_t b) const { return max(a, b); }
};

// A scan, from 0, of a sequence that the block feeds in one value per thread at a time.
template <class Combine>
class RunningScan {
 public:
  struct Result {
    int64_t before, after;
  };

  __device__ Result next(int64_t value) {
    __shared__ int64_t warp_totals[kTableThreads / kWarpSize];
    const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
    const int64_t in_warp = scan_warp(value);
    if (lane == kWarpSize - 1) warp_totals[warp] = in_warp;
    __syncthreads();
    const int64_t by_warp = scan_warp(lane * kWarpSize < blockDim.x ? warp_totals[lane] : 0);
    __syncthreads();

    const int64_t earlier_warps = __shfl_sync(kAllLanes, by_warp, max(warp - 1, 0));
    const int64_t earlier_lanes = __shfl_up_sync(kAllLanes, in_warp, 1);
    int64_t before = carried_;
    if (warp > 0) before = Combine{}(before, earlier_warps);
    if (lane > 0) before = Combine{}(before, earlier_lanes);
    carried_ = Combine{}(carried_, __shfl_sync(kAllLanes, by_warp, kWarpSize - 1));
    return {before, Combine{}(before, value)};
  }

 private:
  __device__ static int64_t scan_warp(int64_t value) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const int64_t other = __shfl_up_sync(kAllLanes, value, distance);
      if (threadIdx.x % kWarpSize >= distance) value = Combine{}(value, other);
    }
    return value;
  }

  int64_t carried_ = 0;
};

// Clamped far outside any tensor, yet so that 2^20 of them cannot overflow a sum.
__device__ inline int64_t read_offset(const gmm_offsets& offsets, int group) {
  constexpr int64_t kBound = int64_t(1) << 42;
  const int64_t at = group * offsets.stride;
  const int64_t value = offsets.is_64_bit ? static_cast<const int64_t*>(offsets.data)[at]
                                          : static_cast<const int32_t*>(offsets.data)[at];
  return max(-kBound, min(value, kBound));
}

__global__ void __launch_bounds__(kTableThreads)
    build_group_table(const __grid_constant__ TableRecipe recipe) {
  admit_next_kernel();
  await_previous_kernel();
  const TileSource& source = recipe.source;
  const bool ragged = recipe.form == GMM_RAGGED_ROWS || source.ragged_depth;
  const int64_t total = source.ragged_depth ? recipe.shape.k : recipe.shape.m;
  if (threadIdx.x == 0) *source.claimed = 0;

  RunningScan<Sum> sizes, tiles;
  RunningScan<Maximum> ends;
  for (int first = 0; first < source.count; first += blockDim.x) {
    const int index = first + threadIdx.x;
    const bool given = index < recipe.groups;
    const gmm_shape shape = recipe.shapes && given ? recipe.shapes[index] : recipe.shape;
    Group group{0, shape.m, shape.n, shape.k};

    if (ragged) {
      int64_t claimed_end = given ? read_offset(recipe.offsets, index) : 0;
      if (recipe.offsets.are_sizes) claimed_end = sizes.next(claimed_end).after;
      const auto [start, end] = ends.next(given ? min(claimed_end, total) : total);
      if (given && end != claimed_end) saw_bad_offsets = 1;
      group.start = start;
      (source.ragged_depth ? group.k : group.m) = end - start;
    }
    if (!given) group.k = 0;
    const bool written = given ? group.k > 0 || recipe.writes_empty_sums : recipe.writes_tail;

    const int64_t tile_end = tiles.next(written ? source.tiles_in(group) : 0).after;
    if (index < source.count) {
      source.groups[index] = group;
      source.tile_ends[index] = tile_end;
    }
  }
}

}  // namespace groupmm
