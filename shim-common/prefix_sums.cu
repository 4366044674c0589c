// Each warp scans a range of chunks. Each of the three totals of a `PrefixSum` needs the one before
// it, so one round finds one total for every range, and the next starts from those of the earlier
// ranges.
#include "prefix_sums.cuh"

#include <algorithm>

#include "launch.cuh"

namespace groupmm {
namespace {

// Reading this many groups takes about as long as these launches.
constexpr size_t kMostGroupsWithout = 512;
constexpr unsigned kMostRanges = 128;

enum Round { kClaimedEnds, kEnds, kTiles, kStore };

struct Params {
  GroupSource groups;
  Tiling tiling;
  PrefixSum *ranges, *prefix_sums;
  int first_round, round;

  __device__ bool has_found(Round total) const { return first_round <= total && total < round; }
};

// With those totals that earlier rounds have found.
__device__ PrefixSum start_of_range(const Params& params) {
  PrefixSum mine{};
  for (unsigned range = lane(); range < blockIdx.x; range += kWarpSize) {
    const PrefixSum& totals = params.ranges[range];
    if (params.has_found(kClaimedEnds)) mine.claimed_end += totals.claimed_end;
    if (params.has_found(kEnds)) mine.end = max(mine.end, totals.end);
    if (params.has_found(kTiles)) mine.tiles_end += totals.tiles_end;
  }
  const auto sum = [](int64_t a, int64_t b) { return a + b; };
  return {of_last_lane(scan_warp(mine.claimed_end, sum)),
          of_last_lane(scan_warp(mine.tiles_end, sum)),
          of_last_lane(scan_warp(mine.end, [](int a, int b) { return max(a, b); }))};
}

__global__ void __launch_bounds__(kWarpSize)
    prefix_sum_kernel(GROUPMM_GRID_CONSTANT Params params) {
  pdl_launch_dependents();
  pdl_wait();
  const unsigned chunks = chunk_count(params.groups.groups);
  const int first = chunks * blockIdx.x / gridDim.x, end = chunks * (blockIdx.x + 1) / gridDim.x;
  PrefixSum passed = start_of_range(params);
  GroupChunk chunk;
  chunk.open(params.groups, first, passed);
  for (int i = first; i < end; ++i) {
    if (params.round == kStore && lane() == 0) params.prefix_sums[i] = passed;
    chunk.advance(params.groups, params.tiling);
    passed = chunk.passed();
  }
  if (lane() > 0) return;
  PrefixSum& totals = params.ranges[blockIdx.x];
  if (params.round == kClaimedEnds) totals.claimed_end = passed.claimed_end;
  if (params.round == kEnds) totals.end = passed.end;
  if (params.round == kTiles) totals.tiles_end = passed.tiles_end;
}

}  // namespace

size_t prefix_sum_bytes(size_t groups) {
  return groups > kMostGroupsWithout ? (kMostRanges + chunk_count(groups)) * sizeof(PrefixSum) : 0;
}

const PrefixSum* compute_prefix_sums(const Job& job, const GroupSource& groups, Tiling tiling,
                                     void* memory) {
  if (prefix_sum_bytes(groups.groups) == 0) return nullptr;
  const auto ranges = static_cast<PrefixSum*>(memory);
  const bool is_ragged = groups.ragged_rows || groups.ragged_k;
  const Round first = !is_ragged ? kTiles : groups.offsets.are_sizes ? kClaimedEnds : kEnds;
  const unsigned ctas =
      std::min({kMostRanges, job.launch.sms, unsigned(chunk_count(groups.groups))});
  for (int round = first; round <= kStore; ++round) {
    enqueue(job, prefix_sum_kernel, {ctas, kWarpSize},
            Params{groups, tiling, ranges, ranges + kMostRanges, first, round});
  }
  return ranges + kMostRanges;
}

void preload_prefix_sums() { preload(prefix_sum_kernel); }

}  // namespace groupmm
