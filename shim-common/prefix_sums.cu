// Each warp walks a span of windows. A milestone's three totals each need the one before them, so
// a round finds one of them for every span, and the next starts from those of the earlier spans.
#include "prefix_sums.cuh"

#include <algorithm>

#include "launch.cuh"

namespace groupmm {
namespace {

// Reading so many takes about as long as these launches.
constexpr size_t kMostGroupsWithout = 512;
constexpr unsigned kMostSpans = 128;

enum Round { kClaimedEnds, kEnds, kTiles, kMilestones };

struct Params {
  GroupSource groups;
  Tiling tiling;
  PrefixSum *spans, *prefix_sums;
  int first_round, round;

  __device__ bool has_found(Round total) const { return first_round <= total && total < round; }
};

// With those totals that earlier rounds have found.
__device__ PrefixSum start_of_span(const Params& params) {
  PrefixSum mine{};
  for (unsigned span = lane(); span < blockIdx.x; span += kWarpSize) {
    const PrefixSum& totals = params.spans[span];
    if (params.has_found(kClaimedEnds)) mine.claimed_end += totals.claimed_end;
    if (params.has_found(kEnds)) mine.end = max(mine.end, totals.end);
    if (params.has_found(kTiles)) mine.tiles_end += totals.tiles_end;
  }
  const auto sum = [](int64_t a, int64_t b) { return a + b; };
  return {of_last_lane(scan_warp(mine.claimed_end, sum)),
          of_last_lane(scan_warp(mine.tiles_end, sum)),
          of_last_lane(scan_warp(mine.end, [](int a, int b) { return max(a, b); }))};
}

__global__ void __launch_bounds__(kWarpSize) prefix_sum_kernel(GROUPMM_IN_PLACE Params params) {
  pdl_launch_dependents();
  pdl_wait();
  const unsigned chunks = chunk_count(params.groups.groups);
  const int first = chunks * blockIdx.x / gridDim.x, end = chunks * (blockIdx.x + 1) / gridDim.x;
  PrefixSum passed = start_of_span(params);
  GroupChunk chunk;
  chunk.open(params.groups, first, passed);
  for (int i = first; i < end; ++i) {
    if (params.round == kMilestones && lane() == 0) params.prefix_sums[i] = passed;
    chunk.advance(params.groups, params.tiling);
    passed = chunk.passed();
  }
  if (lane() > 0) return;
  PrefixSum& totals = params.spans[blockIdx.x];
  if (params.round == kClaimedEnds) totals.claimed_end = passed.claimed_end;
  if (params.round == kEnds) totals.end = passed.end;
  if (params.round == kTiles) totals.tiles_end = passed.tiles_end;
}

}  // namespace

size_t prefix_sum_bytes(size_t groups) {
  return groups > kMostGroupsWithout ? (kMostSpans + chunk_count(groups)) * sizeof(PrefixSum) : 0;
}

const PrefixSum* compute_prefix_sums(const Job& job, const GroupSource& groups, Tiling tiling,
                                     void* memory) {
  if (prefix_sum_bytes(groups.groups) == 0) return nullptr;
  const auto spans = static_cast<PrefixSum*>(memory);
  const bool is_ragged = groups.ragged_rows || groups.ragged_k;
  const Round first = !is_ragged ? kTiles : groups.offsets.are_sizes ? kClaimedEnds : kEnds;
  const unsigned blocks =
      std::min({kMostSpans, job.launch.sms, unsigned(chunk_count(groups.groups))});
  for (int round = first; round <= kMilestones; ++round) {
    enqueue(job, prefix_sum_kernel, {blocks, kWarpSize},
            Params{groups, tiling, spans, spans + kMostSpans, first, round});
  }
  return spans + kMostSpans;
}

void preload_prefix_sums() { preload(prefix_sum_kernel); }

}  // namespace groupmm
