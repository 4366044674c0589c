#include "tile_scheduler.cuh"

#include <algorithm>

#include "launch.cuh"

namespace groupmm {
namespace {

struct TableParams {
  GroupSource groups;
  Tiling tiling;
  GroupEntry* table;
};

// One wave builds the table, or several if there are prefix sums for them to start from. A group
// with no output gets no tiles, and one with K = 0 gets the tiles that write its zeros.
__global__ void __launch_bounds__(kWarpSize) table_kernel(const TableParams params) {
  const int tail = params.groups.groups;
  const PrefixSum* const prefix_sums = params.groups.prefix_sums;
  GroupChunk chunk;
  chunk.open(params.groups);
  for (int i = blockIdx.x; i < chunk_count(tail); i += gridDim.x) {
    if (prefix_sums) chunk.open(params.groups, i, prefix_sums[i]);
    const int64_t passed = of_last_lane(chunk.tiles_end);
    chunk.advance(params.groups, params.tiling);
    const int64_t earlier = of_earlier_lane(1, chunk.tiles_end);
    const Group& group = chunk.group;
    if (chunk.index <= tail) {
      params.table[chunk.index] = {
          lane() == 0 ? passed : earlier, chunk.tiles_end, group.start, group.m, group.n, group.k};
    }
  }
}

}  // namespace

TileScheduler TileScheduler::open(const Job& job, const GroupSource& groups, Tiling tiling,
                                  void* workspace) {
  const auto table = static_cast<GroupEntry*>(workspace);
  const unsigned ctas =
      groups.prefix_sums ? std::min<unsigned>(chunk_count(groups.groups), job.launch.sms) : 1;
  enqueue(job, table_kernel, {ctas, kWarpSize}, TableParams{groups, tiling, table});
  return {table, groups.groups, tiling};
}

void TileScheduler::preload() { groupmm::preload(table_kernel); }

}  // namespace groupmm
