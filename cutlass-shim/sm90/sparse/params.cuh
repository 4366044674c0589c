// From a launch to the block-sparse kernel's arguments.
#pragma once

#include "../params.cuh"
#include "smem_tile.cuh"

namespace groupmm::sm90::sparse {

// A number of matrices of one shape, in each batch.
struct Stack {
  uint64_t rows, cols, groups;
};

inline Mapped map_stack(const gmm_gemm& gemm, const gmm_operand& operand, Stack stack,
                        int64_t batch_stride, SmemTile (SmemTiles::*smem_tile_of)(bool) const) {
  const gmm_sparsity& sparsity = *gemm.sparsity;
  const bool is_row_major = operand.layout == GMM_ROW_MAJOR;
  Mapped mapped{{}, is_row_major, operand.group_stride != 0, batch_stride != 0};
  if (stack.rows == 0 || stack.cols == 0 || stack.groups == 0) return mapped;  // no tile uses it

  const SmemTile smem_tile =
      (SmemTiles{sparsity.grid.block, sparsity.is_output_sparse != 0}.*smem_tile_of)(is_row_major);
  const uint64_t leading_dimension =
      is_row_major ? operand.first.row_stride : operand.first.col_stride;
  const auto bytes = [&](uint64_t stride) {
    return (stride ? stride : leading_dimension) * kElementBytes;
  };
  const Boxes boxes{
      operand.first.data,
      {is_row_major ? stack.cols : stack.rows, is_row_major ? stack.rows : stack.cols,
       mapped.has_groups ? stack.groups : 1, mapped.has_batches ? uint64_t(sparsity.batches) : 1},
      {bytes(leading_dimension), bytes(operand.group_stride), bytes(batch_stride)},
      smem_tile.box_inner(),
      smem_tile.box_outer()};
  uint64_t span_bytes = boxes.lengths[0] * kElementBytes;
  for (int i = 0; i < 3; ++i) span_bytes += (boxes.lengths[i + 1] - 1) * boxes.strides_bytes[i];
  mapped.map = encode_boxes(operand.format.element, boxes, span_bytes);
  return mapped;
}

inline Params prepare(const Job& job) {
  const gmm_gemm& gemm = job.gemm();
  const gmm_sparsity& sparsity = *gemm.sparsity;
  const uint64_t m = gemm.shape.m, n = gemm.shape.n, k = gemm.shape.k, heads = gemm.groups;
  const uint64_t block = sparsity.grid.block;
  const Stack blocks{block, block, uint64_t(sparsity.grid.blocks)};
  Params params{};
  params.a = map_stack(gemm, gemm.a, sparsity.is_output_sparse ? Stack{m, k, heads} : blocks,
                       sparsity.a_batch_stride, &SmemTiles::a);
  params.b = map_stack(gemm, gemm.b, {k, n, heads}, sparsity.b_batch_stride, &SmemTiles::b);
  // The columns of a column-major D are whole blocks long, so a tensor map can always clip them.
  const bool has_whole_columns =
      gemm.d.layout == GMM_COLUMN_MAJOR && gemm.d.alignment_bytes >= kMapAlignment;
  params.d_uses_tma = is_16_bit_store(gemm) && (has_whole_columns || can_map_output(gemm));
  if (params.d_uses_tma) {
    params.d = map_stack(gemm, gemm.d, sparsity.is_output_sparse ? blocks : Stack{m, n, heads},
                         sparsity.d_batch_stride, &SmemTiles::d);
  }
  params.scheduler = groupmm::sparse::TileScheduler::open(job, kBoxSize);
  params.output = groupmm::sparse::output_of(gemm);
  return params;
}

}  // namespace groupmm::sm90::sparse
