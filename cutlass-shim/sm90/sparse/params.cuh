// From a launch to the block-sparse kernel's arguments.
#pragma once

#include "slab.cuh"

namespace groupmm::sm90::sparse {

// So many matrices of one shape, for each batch.
struct Stack {
  uint64_t rows, cols, groups;
};

inline Mapped map_stack(const gmm_launch& launch, const gmm_operand& operand, Stack stack,
                        int64_t batch_stride, Slab (Slabs::*slab_of)(bool) const) {
  const gmm_sparsity& sparsity = *launch.sparsity;
  const bool is_row_major = operand.layout == GMM_ROW_MAJOR;
  Mapped mapped{{}, is_row_major, operand.group_stride != 0, batch_stride != 0};
  if (stack.rows == 0 || stack.cols == 0 || stack.groups == 0) return mapped;  // no tile uses it

  const Slab slab = (Slabs{sparsity.grid.block, sparsity.samples != 0}.*slab_of)(is_row_major);
  const uint64_t line_stride = is_row_major ? operand.first.row_stride : operand.first.col_stride;
  const auto bytes = [&](uint64_t stride) {
    return (stride ? stride : line_stride) * kElementBytes;
  };
  const Boxes boxes{
      operand.first.data,
      {is_row_major ? stack.cols : stack.rows, is_row_major ? stack.rows : stack.cols,
       mapped.has_groups ? stack.groups : 1, mapped.has_batches ? uint64_t(sparsity.batches) : 1},
      {bytes(line_stride), bytes(operand.group_stride), bytes(batch_stride)},
      slab.line_length(),
      slab.box_lines()};
  uint64_t span_bytes = boxes.lengths[0] * kElementBytes;
  for (int i = 0; i < 3; ++i) span_bytes += (boxes.lengths[i + 1] - 1) * boxes.strides_bytes[i];
  mapped.map = encode_boxes(launch.input, boxes, span_bytes);
  return mapped;
}

inline Params prepare(const Job& job) {
  const gmm_launch& launch = job.launch;
  const gmm_sparsity& sparsity = *launch.sparsity;
  const uint64_t m = launch.shape.m, n = launch.shape.n, k = launch.shape.k, heads = launch.groups;
  const uint64_t block = sparsity.grid.block;
  const Stack blocks{block, block, uint64_t(sparsity.grid.ctas)};
  Params params{};
  params.a = map_stack(launch, launch.a, sparsity.samples ? Stack{m, k, heads} : blocks,
                       sparsity.a_batch_stride, &Slabs::a);
  params.b = map_stack(launch, launch.b, {k, n, heads}, sparsity.b_batch_stride, &Slabs::b);
  // The columns of a column-major result are whole blocks long, so a map can always clip them.
  const bool has_whole_columns =
      launch.d.layout == GMM_COLUMN_MAJOR && launch.d.alignment_bytes >= kMapAlignment;
  params.d_is_mapped = launch.output != GMM_F32 && !launch.accumulate &&
                       (has_whole_columns || can_map_output(launch));
  if (params.d_is_mapped) {
    params.d = map_stack(launch, launch.d, sparsity.samples ? blocks : Stack{m, n, heads},
                         sparsity.d_batch_stride, &Slabs::d);
  }
  params.source = groupmm::sparse::TileScheduler::open(job, kBoxSize);
  params.output = groupmm::sparse::output_of(launch);
  return params;
}

}  // namespace groupmm::sm90::sparse
