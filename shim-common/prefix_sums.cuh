// With many groups, launches before the GEMM store prefix sums of the tile counts for each chunk of
// groups. The tile scheduler can then skip ahead to a tile's group without reading all those before
// it.
#pragma once

#include "groups.cuh"
#include "job.h"

namespace groupmm {

// 0 if the groups are so few that reading them all is quicker than those launches.
size_t prefix_sum_bytes(size_t groups);

// Queues the launches, which fill `memory`. Returns null if there are none.
const PrefixSum* compute_prefix_sums(const Job& job, const GroupSource& groups, Tiling tiling,
                                     void* memory);

void preload_prefix_sums();

}  // namespace groupmm
