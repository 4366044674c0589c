// A counting sort of rows by adapter. Their order within one is left to chance, which changes no
// bit: a row's accumulators do not depend on its place in a tile.
#include "launch.cuh"
#include "segments.cuh"

namespace groupmm::small_m {
namespace {

constexpr int kThreads = 1024;

struct Params {
  Ids ids;
  int rows;
  int* grouping;
};

// The whole CTA calls it. It leaves each bucket's end in `ends`. Rows with no adapter come last.
__device__ __forceinline__ void sort(const Params& params, int buckets, int* ends) {
  int* const order = params.grouping + buckets;
  const auto take_place = [&](int row) {
    const int id = params.ids.at(row);
    return atomicAdd(&ends[id < 0 ? buckets - 1 : id], 1);
  };
  for (int i = threadIdx.x; i < buckets; i += kThreads) ends[i] = 0;
  __syncthreads();
  // If the caller changes the ids meanwhile, the order must still hold rows alone, and no more.
  for (int row = threadIdx.x; row < params.rows; row += kThreads) {
    order[row] = row;
    take_place(row);
  }
  __syncthreads();
  // Counts become starts, which become ends as the places are taken.
  for (int first = 0, taken = 0; threadIdx.x < kWarpSize && first < buckets; first += kWarpSize) {
    const int bucket = first + lane(), count = bucket < buckets ? ends[bucket] : 0;
    const int end = taken + scan_warp(count, [](int a, int b) { return a + b; });
    if (bucket < buckets) ends[bucket] = end - count;
    taken = of_last_lane(end);
  }
  __syncthreads();
  for (int row = threadIdx.x; row < params.rows; row += kThreads) {
    order[min(take_place(row), params.rows - 1)] = row;
  }
}

// One CTA. Rows queue for their counters, so those lie in shared memory if they fit.
__global__ void __launch_bounds__(kThreads) grouping_kernel(GROUPMM_GRID_CONSTANT Params params) {
  __shared__ int ends[kThreads];
  const int buckets = params.ids.adapters + 1;
  pdl_launch_dependents();
  pdl_wait();
  if (buckets > kThreads) return sort(params, buckets, params.grouping);
  sort(params, buckets, ends);
  __syncthreads();
  if (threadIdx.x < buckets) params.grouping[threadIdx.x] = ends[threadIdx.x];
}

}  // namespace

void group_rows(const Job& job, const Ids& ids) {
  const Params params{ids, job.gemm().shape.m, job.gemm().segments->grouping};
  enqueue(job, grouping_kernel, {1, kThreads}, params);
}

void preload_grouping() { preload(grouping_kernel); }

}  // namespace groupmm::small_m
