#include "params.cuh"

#include <algorithm>

namespace groupmm::sm90 {
namespace {

// The workers end up to a tile's time apart. Half tiles narrow that but are slower for each row, so
// only groups that start in the last quarter of a round get them, and only after two rounds.
int halved_from(const Job& job) {
  constexpr int kShortestHalf = 128;  // a shorter tile is hardly quicker
  const gmm_shape& shape = job.launch.shape;
  const int rows = job.kernel.tile_m, workers = job.launch.sms / job.kernel.sms_per_tile;
  const int round_rows = workers * rows / std::max(1, ceil_div<int>(shape.n, job.kernel.tile_n));
  const bool pays = rows / 2 >= kShortestHalf && shape.m > 2 * round_rows;
  return pays ? shape.m - round_rows / 4 : INT32_MAX;
}

}  // namespace

Params prepare(const Job& job, Stores stores) {
  const gmm_launch& launch = job.launch;
  Setup setup(job);
  Params params{};
  params.a = map_operand(launch, Role::kA, kBoxSize, setup);
  params.b = map_operand(launch, Role::kB, kBoxSize, setup);
  const bool has_lead = params.a.addressing == Addressing::kPackedInner ||
                        params.b.addressing == Addressing::kPackedInner;
  params.trims = has_lead && launch.form == GMM_RAGGED_DEPTH;

  // A map clips only a group's end, so it cannot store rows that begin after a lead.
  params.d_is_mapped = stores.box_lines > 0 &&
                       (has_plain_output(launch) || !stores.maps_only_plain) &&
                       can_map_output(launch) && (!has_lead || params.trims);
  if (params.d_is_mapped) params.d = map_operand(launch, Role::kD, stores.box_lines, setup);
  params.has_lists = params.a.list || params.b.list || params.d.list;
  // A list is staged only once, as maps or as matrices.
  params.output = setup.output(!params.d.list);

  // Elsewhere than in packed rows, no map can clip a box at a tile's end.
  const bool clips_rows = launch.form == GMM_RAGGED_ROWS && !has_lead;
  Tiling tiling{int(job.kernel.tile_m), int(job.kernel.tile_n),
                clips_rows ? stores.m_multiple : kBoxSize};
  if (clips_rows) tiling.halved_from = halved_from(job);
  if (has_lead) tiling.start_alignment = kMapAlignment / bytes_of(launch.input);
  params.tiles = setup.finish(tiling);
  return params;
}

}  // namespace groupmm::sm90
