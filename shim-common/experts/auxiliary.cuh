// What the auxiliary kernels share: how teams of lanes divide the work, and how they read ids and
// weights.
#pragma once

#include <algorithm>

#include "registry.cuh"
#include "vectors.cuh"

namespace groupmm::experts {

__host__ __device__ inline int slots_of(const gmm_routing& routing) {
  return routing.tokens * routing.top_k;
}

__host__ __device__ inline int blocks_across(int cols) { return ceil_div(cols, GMM_BLOCK); }

inline void expect_ids(const gmm_typed& ids) {
  expect_dtype(ids.dtype, 1u << GMM_I32 | 1u << GMM_I64, "ids");
}

// Negative if the expert is elsewhere.
__device__ inline int expert_of(const gmm_routing& routing, const gmm_typed& ids, int slot) {
  const int token = slot / routing.top_k, place = slot % routing.top_k;
  const int64_t id = ids.dtype == GMM_I64 ? *element_at<const int64_t>(ids.matrix, token, place)
                                          : *element_at<const int32_t>(ids.matrix, token, place);
  return id < 0 || id >= routing.experts ? -1 : id;
}

// The types that `with_type` knows, which the host must check.
constexpr uint32_t kFloatTypes = kDtypeSet<bf16, f16, f32>;

// Calls `use` with a null pointer to the floating-point type.
template <class Use>
__device__ __forceinline__ auto with_type(gmm_dtype dtype, Use use) {
  return dtype == GMM_F32   ? use(static_cast<f32*>(nullptr))
         : dtype == GMM_F16 ? use(static_cast<f16*>(nullptr))
                            : use(static_cast<bf16*>(nullptr));
}

__device__ inline float read_any(const gmm_typed& from, int row, int col) {
  return with_type(from.dtype, [&](auto* type) {
    return upcast(*element_at<std::remove_pointer_t<decltype(type)>>(from.matrix, row, col));
  });
}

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

// Each auxiliary kernel begins with this.
__device__ inline void pdl_sync() {
  pdl_wait();
  pdl_launch_dependents();
}

void route(const Job& job, const gmm_route& sort);
void preload_route();

template <class T>
struct Quantizer {
  static void launch(const Job& job, const gmm_quantize& work);
  static void preload();
};

}  // namespace groupmm::experts
