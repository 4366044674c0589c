// The routing of tokens that are already in the order of their experts. The caller's offsets are
// read once and clamped, so no later step can be led outside a tensor.
#include <cstring>
#include <vector>

#include "auxiliary.cuh"
#include "groups.cuh"

namespace groupmm::experts {
namespace {

// One CTA places so many tokens in less time than a second launch takes.
constexpr int kFewTokens = 8 * kThreads;

struct Params {
  gmm_route_sorted sorted;
  unsigned* saw_bad_offsets;  // set if this launch finds the bounds
  bool places_tokens;
};

__device__ inline int64_t clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

// One warp calls it. As for a GEMM, ends become a running maximum up to the number of tokens.
__device__ inline void find_bounds(const Params& params) {
  // Far outside any tensor, yet so that 2^20 of them cannot overflow a sum.
  constexpr int64_t kBound = int64_t(1) << 42;
  const gmm_route_sorted& sorted = params.sorted;
  const gmm_routing& routing = sorted.routing;
  if (lane() == 0) routing.bounds[0] = 0;
  int64_t claimed = 0;
  for (int first = 0, end = 0; first < routing.experts; first += kWarpSize) {
    const int expert = first + lane();
    const bool exists = expert < routing.experts;
    const int64_t given = exists ? integer_at(sorted.offsets, expert) : 0;
    const int64_t own =
        sorted.capacity ? clamp(given, 0, sorted.capacity) : clamp(given, -kBound, kBound);
    const int64_t sum = scan_warp(own, [](int64_t a, int64_t b) { return a + b; });
    claimed = sorted.offsets.are_sizes ? of_last_lane(claimed) + sum : own;
    const int clamped = clamp(claimed, of_last_lane(end), routing.tokens);
    end = scan_warp(clamped, [](int a, int b) { return max(a, b); });
    if (exists) routing.bounds[expert + 1] = end;
    if (exists && (own != given || end != claimed)) *params.saw_bad_offsets = 1;
  }
}

__device__ inline void place_tokens(const gmm_route_sorted& sorted) {
  const gmm_routing& routing = sorted.routing;
  for (int token = blockIdx.x * kThreads + threadIdx.x; token < routing.tokens;
       token += gridDim.x * kThreads) {
    int row = token, end = routing.bounds[routing.experts];
    if (sorted.capacity) {
      const int* const bounds = routing.bounds + token / sorted.capacity;
      row = bounds[0] + token % sorted.capacity;
      end = bounds[1];
    }
    routing.row_of_slot[token] = row < end ? row : -1;
    if (row >= end) continue;
    routing.token_of_row[row] = token;
    routing.weight_of_row[row] = weight_of(sorted.weights, token, 0);
  }
}

// A grid of one CTA may do both steps.
__global__ void __launch_bounds__(kThreads)
    route_sorted_kernel(GROUPMM_GRID_CONSTANT Params params) {
  pdl_sync();
  if (params.saw_bad_offsets && threadIdx.x < kWarpSize) find_bounds(params);
  __syncthreads();
  if (params.places_tokens) place_tokens(params.sorted);
}

// The ends are valid, and are those of more rows. The tokens are a range of those, from `capacity`
// on.
__global__ void __launch_bounds__(kThreads)
    row_range_kernel(GROUPMM_GRID_CONSTANT gmm_route_sorted sorted) {
  pdl_sync();
  const int* const bounds = static_cast<const int*>(sorted.offsets.data) - 1;
  for (int index = threadIdx.x; index <= sorted.routing.experts; index += kThreads) {
    sorted.routing.bounds[index] = clamp(bounds[index] - sorted.capacity, 0, sorted.routing.tokens);
  }
}

void upload_bounds(const Job& job, const gmm_route_sorted& sorted) {
  const size_t bytes = sorted.routing.experts * sizeof(int32_t);
  std::vector<char> bounds(round_up<size_t>(sizeof(int32_t) + bytes, kVectorBytes));
  if (bytes) std::memcpy(bounds.data() + sizeof(int32_t), sorted.offsets.data, bytes);
  send_tables(job, reinterpret_cast<char*>(sorted.routing.bounds), bounds);
}

}  // namespace

void route_sorted(const Job& job, const gmm_route_sorted& sorted) {
  if (sorted.offsets.has_start) return enqueue(job, row_range_kernel, {1, kThreads}, sorted);
  expect_weights(sorted.weights);
  const auto run = [&](unsigned ctas, unsigned* flag, bool places) {
    enqueue(job, route_sorted_kernel, {ctas, kThreads}, Params{sorted, flag, places});
  };
  const int tokens = slots_of(sorted.routing);
  const bool places_tokens = sorted.routing.top_k > 0;
  if (!sorted.offsets.on_device) {
    upload_bounds(job, sorted);
    if (!places_tokens) return;
  } else {
    run(1, job.bad_offsets_flag(), places_tokens && tokens <= kFewTokens);
    if (tokens <= kFewTokens) return;
  }
  run(std::clamp<unsigned>(ceil_div(tokens, kThreads), 1, job.resident_ctas(8)), nullptr, true);
}

void preload_route_sorted() {
  preload(route_sorted_kernel);
  preload(row_range_kernel);
}

}  // namespace groupmm::experts
