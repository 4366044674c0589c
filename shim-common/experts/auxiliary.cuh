// What the auxiliary kernels share: how teams of lanes divide the work.
#pragma once

#include <algorithm>

#include "slots.cuh"

namespace groupmm::experts {

// The type of a GEMM's output that has yet to be multiplied by its row's weight.
template <class T>
using Unweighted = std::conditional_t<std::is_same_v<T, f16>, f32, T>;

__host__ __device__ inline int blocks_across(int cols) { return ceil_div(cols, GMM_BLOCK); }

constexpr int kThreads = 256, kTeams = kThreads / kTeamLanes;

// A lane's part of a team's block of one row.
struct Place {
  int row, block, col;
  int count;      // how many of its 8 columns exist
  bool is_first;  // whether it is the first lane of a team that has work
};

// Calls `work` with whole warps. A team that has run out of work gets the last row, and no columns.
template <class Work>
__device__ __forceinline__ void for_each_block(int rows, int blocks, int cols, Work work) {
  if (blocks == 0) return;
  const unsigned team = blockIdx.x * kTeams + threadIdx.x / kTeamLanes, teams = gridDim.x * kTeams;
  const int member = threadIdx.x % kTeamLanes;
  const int rows_on = teams / blocks, blocks_on = teams % blocks;
  for (int row = team / blocks, block = team % blocks; first_lane_with(row < rows) >= 0;) {
    const int col = block * GMM_BLOCK + member * kVectorCols;
    const bool is_live = row < rows;
    const int count = is_live ? min(max(cols - col, 0), kVectorCols) : 0;
    work(Place{min(row, rows - 1), block, col, count, is_live && member == 0});
    const bool wraps = block + blocks_on >= blocks;
    block += blocks_on - (wraps ? blocks : 0);
    row += rows_on + wraps;
  }
}

// Far more CTAs than are resident, so that the hardware evens them out.
inline unsigned ctas_for(const Job& job, int64_t rows, int64_t blocks) {
  constexpr unsigned kCtasPerSm = 64;
  const int64_t wanted = ceil_div<int64_t>(rows * blocks, kTeams);
  return std::clamp<int64_t>(wanted, 1, job.resident_ctas(kCtasPerSm));
}

// Queues a kernel that calls `for_each_block` with at most so many rows.
template <class Work>
void run_blocks(const Job& job, void (*kernel)(Work), const Work& work, int rows, int blocks) {
  enqueue(job, kernel, {ctas_for(job, rows, blocks), kThreads}, work);
}

// Each auxiliary kernel begins with this.
__device__ inline void pdl_sync() {
  pdl_wait();
  pdl_launch_dependents();
}

void route(const Job& job, const gmm_route& sort);
void preload_route();

void route_sorted(const Job& job, const gmm_route_sorted& sorted);
void preload_route_sorted();

template <class T>
struct Permuter {
  static void gather(const Job& job, const gmm_permute& work);
  static void combine(const Job& job, const gmm_permute& work);
  static void routing_gradient(const Job& job, const gmm_routing_gradient& work);
  static void preload();
};

template <class T>
struct Quantizer {
  static void launch(const Job& job, const gmm_quantize& work);
  static void preload();
};

template <class T>
struct Widener {
  static void launch(const Job& job, const gmm_widen& work);
  static void preload();
};

}  // namespace groupmm::experts
