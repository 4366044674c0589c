// What the kernels of all passes share: their arguments, and how teams of lanes divide the work.
#pragma once

#include <algorithm>

#include "families.cuh"
#include "vectors.cuh"

namespace groupmm::experts {

// A pass, with copies of what it points at.
struct Aux {
  gmm_pass pass;
  gmm_routing routing;
  gmm_activating activating;
  bool has_routing, has_activating;

  explicit Aux(const gmm_pass& given)
      : pass(given),
        routing(given.routing ? *given.routing : gmm_routing{}),
        activating(given.activating ? *given.activating : gmm_activating{}),
        has_routing(given.routing),
        has_activating(given.activating) {}

  __host__ __device__ int slots() const { return routing.tokens * routing.top_k; }
  __host__ __device__ int blocks_across() const { return ceil_div(pass.cols, GMM_BLOCK); }
  int most_rows() const { return has_routing ? slots() : pass.rows; }
  __device__ int live_rows() const {
    return has_routing ? routing.bounds[routing.experts] : pass.rows;
  }

  // Negative if the expert is elsewhere.
  __device__ int expert_of(int slot) const {
    const gmm_matrix& ids = pass.ids.matrix;
    const int token = slot / routing.top_k, place = slot % routing.top_k;
    const int64_t id = pass.ids.dtype == GMM_I64 ? *element_at<const int64_t>(ids, token, place)
                                                 : *element_at<const int32_t>(ids, token, place);
    return id < 0 || id >= routing.experts ? -1 : id;
  }
};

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
  int count;      // of its columns that there are: 0 to 8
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

// Far more blocks than are resident, so that the hardware evens them out.
inline unsigned blocks_for(const Job& job, int64_t rows, int64_t blocks_across) {
  constexpr unsigned kCtasPerSm = 64;
  const int64_t wanted = ceil_div<int64_t>(rows * blocks_across, kTeams);
  return std::clamp<int64_t>(wanted, 1, job.resident_ctas(kCtasPerSm));
}

// Each pass's kernel begins with this.
__device__ inline void pdl_sync() {
  pdl_wait();
  pdl_launch_dependents();
}

void route(const Job& job, const Aux& sweep);
void preload_route();

template <class T>
struct Quantizer {
  static void launch(const Job& job, const Aux& sweep);
  static void preload();
};

}  // namespace groupmm::experts
