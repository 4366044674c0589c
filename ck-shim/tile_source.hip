#include "tile_source.cuh"

#include <algorithm>

#include "launch.cuh"

namespace groupmm {
namespace {

struct TableParams {
  GroupSource groups;
  Tiling tiling;
  GroupRow* table;
};

// One wave, or with milestones several. An empty group gets no tiles, and one of zero depth gets
// those that write its zeros.
__global__ void __launch_bounds__(kWarpSize) table_kernel(const TableParams params) {
  const int tail = params.groups.groups;
  const Milestone* const milestones = params.groups.milestones;
  GroupWindow window;
  window.open(params.groups);
  for (int i = blockIdx.x; i < window_count(tail); i += gridDim.x) {
    if (milestones) window.open(params.groups, i, milestones[i]);
    const int64_t passed = of_last_lane(window.tiles_end);
    window.advance(params.groups, params.tiling);
    const int64_t earlier = of_earlier_lane(1, window.tiles_end);
    const Group& group = window.group;
    if (window.index <= tail) {
      params.table[window.index] = {
          lane() == 0 ? passed : earlier, window.tiles_end, group.start, group.m, group.n, group.k};
    }
  }
}

}  // namespace

TileSource TileSource::open(const Job& job, const GroupSource& groups, Tiling tiling,
                            void* scratch) {
  const auto table = static_cast<GroupRow*>(scratch);
  const unsigned blocks =
      groups.milestones ? std::min<unsigned>(window_count(groups.groups), job.launch.sms) : 1;
  enqueue(job, table_kernel, {blocks, kWarpSize}, TableParams{groups, tiling, table});
  return {table, groups.groups, tiling};
}

void TileSource::preload() { groupmm::preload(table_kernel); }

}  // namespace groupmm
