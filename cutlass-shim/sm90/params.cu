// build: target=sm90a
#include "params.cuh"

#include <algorithm>

namespace groupmm::sm90 {
namespace {

// Clusters finish up to one tile's time apart. Tiles of half the M reduce that but are slower for
// each row, so only groups that start in the last quarter of a wave get them, and only if there are
// more than two waves.
int half_tiles_from(const Job& job) {
  constexpr int kSmallestHalf = 128;  // a shorter tile is hardly quicker
  const gmm_shape& shape = job.gemm().shape;
  const int rows = job.kernel.tile.m, clusters = job.launch.sms / job.kernel.sms_per_tile;
  const int wave_rows = clusters * rows / std::max(1, ceil_div<int>(shape.n, job.kernel.tile.n));
  const bool pays = rows / 2 >= kSmallestHalf && shape.m > 2 * wave_rows;
  return pays ? shape.m - wave_rows / 4 : INT32_MAX;
}

// Only a tile of a few k-blocks is over before the next has been found. A cluster then holds a few
// tiles that another might have had sooner, so there must be many waves of them.
bool claims_ahead(const Job& job) {
  constexpr int kMostKBlocks = 4, kLeastWaves = 16;
  const gmm_gemm& gemm = job.gemm();
  const gmm_shape &shape = gemm.shape, &tile = job.kernel.tile;
  if (gemm.form != GMM_RAGGED_ROWS || shape.k > kMostKBlocks * tile.k) return false;
  const int64_t down = std::max<int64_t>(std::min<int64_t>(gemm.groups, shape.m), shape.m / tile.m);
  const int clusters = job.launch.sms / job.kernel.sms_per_tile;
  return down * ceil_div(shape.n, tile.n) >= kLeastWaves * clusters;
}

Gathered gathered(const gmm_operand& operand) {
  const gmm_matrix& matrix = operand.first;
  const int64_t stride = operand.layout == GMM_ROW_MAJOR ? matrix.row_stride : matrix.col_stride;
  return {static_cast<const uint16_t*>(matrix.data), operand.row_index,
          uint32_t(stride * sizeof(uint16_t))};
}

}  // namespace

Params prepare(const Job& job, StoreConfig stores) {
  const gmm_gemm& gemm = job.gemm();
  Setup setup(job);
  Params params{};
  if (gemm.a.row_index) {
    params.gathered = gathered(gemm.a);
  } else {
    params.a = map_operand(gemm, Role::kA, kBoxSize, setup);
  }
  if (gemm.b.row_index) {
    params.gathered = gathered(gemm.b);
  } else {
    params.b = map_operand(gemm, Role::kB, kBoxSize, setup);
  }
  // A kernel that gathers has no K-residue warp, and gets such a layout only in an empty operand.
  const bool has_align_skip =
      !params.gathered.index && (params.a.addressing == Addressing::kRaggedInner ||
                                 params.b.addressing == Addressing::kRaggedInner);
  params.masks_k = has_align_skip && gemm.form == GMM_RAGGED_K;

  // A tensor map clips only a group's end, so it cannot store rows that follow a `align_skip`.
  params.d_uses_tma = stores.box_outer > 0 &&
                      (is_16_bit_store(gemm) || !stores.tma_only_for_16_bit_store) &&
                      can_map_output(gemm) && (!has_align_skip || params.masks_k);
  if (params.d_uses_tma) params.d = map_operand(gemm, Role::kD, stores.box_outer, setup);
  params.has_lists = params.a.list || params.b.list || params.d.list;
  params.claims_ahead = !params.has_lists && claims_ahead(job);
  // A list is uploaded only once, as tensor maps or as matrices.
  params.output = setup.output(!params.d.list);

  // A tensor map can clip a box at a tile's end only where the rows are packed.
  const bool clips_rows = gemm.form == GMM_RAGGED_ROWS && !has_align_skip;
  Tiling tiling{int(job.kernel.tile.m), int(job.kernel.tile.n),
                clips_rows ? stores.m_multiple : kBoxSize};
  if (clips_rows) tiling.half_tiles_from = half_tiles_from(job);
  if (has_align_skip) tiling.start_alignment = kMapAlignment / bytes_of(gemm.a.format.element);
  params.tiles = setup.finish(tiling);
  params.own_k = INT32_MAX;
  if (const gmm_extra_k* extra = gemm.extra) {
    gmm_gemm second = gemm;
    second.a = extra->a;
    second.b = extra->b;
    second.shape.k = extra->k;
    params.extra_a = map_operand(second, Role::kA, kBoxSize, setup);
    params.extra_b = map_operand(second, Role::kB, kBoxSize, setup);
    params.own_k = gemm.shape.k;
    params.tiles.groups.shape.k = round_up(gemm.shape.k, kBoxSize) + extra->k;
  }
  return params;
}

}  // namespace groupmm::sm90
