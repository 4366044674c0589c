#include "setup.cuh"

#include <algorithm>
#include <cstring>

#include "prefix_sums.cuh"
#include "registry.cuh"

namespace groupmm {
namespace {

// Tensor maps need this alignment, so every table gets it.
constexpr size_t kTableAlignment = 128;

constexpr size_t padded(size_t bytes) { return round_up(bytes, kTableAlignment); }

template <size_t kBytes>
struct Upload {
  uint4* to;
  unsigned count;
  uint4 words[kBytes / sizeof(uint4)];
};

// Lanes that read different parameters take turns, so the words are spread over many CTAs.
template <size_t kBytes>
__global__ void upload_kernel(GROUPMM_GRID_CONSTANT Upload<kBytes> upload) {
  pdl_launch_dependents();
  const unsigned first = blockIdx.x * blockDim.x + threadIdx.x;
  pdl_wait();
  for (unsigned i = first; i < upload.count; i += gridDim.x * blockDim.x) {
    upload.to[i] = upload.words[i];
  }
  publish_tables();
}

// Returns how many of the bytes it sent.
template <size_t kBytes>
size_t upload_some(const Job& job, char* to, const char* from, size_t bytes) {
  bytes = std::min(bytes, kBytes);
  Upload<kBytes> upload{reinterpret_cast<uint4*>(to), unsigned(bytes / sizeof(uint4))};
  std::memcpy(upload.words, from, bytes);
  const unsigned ctas = std::min(ceil_div<unsigned>(upload.count, kWarpSize), job.launch.sms);
  enqueue(job, upload_kernel<kBytes>, {ctas, kWarpSize}, upload);
  return bytes;
}

// How many matrices a list has. Only `b` can be one among segments.
size_t list_length(const gmm_gemm& gemm) {
  return gemm.segments ? gemm.segments->adapters : gemm.groups;
}

size_t host_bytes(const gmm_table& table, size_t count) {
  return table.data && !table.on_device ? count * (table.is_64_bit ? 8 : 4) : 0;
}

// What follows the uploaded tables: any prefix sums, and then the tile scheduler's own part.
size_t own_bytes(const gmm_gemm& gemm) {
  return padded(prefix_sum_bytes(gemm.groups)) + TileScheduler::workspace_bytes(gemm);
}

}  // namespace

void send_tables(const Job& job, char* to, const std::vector<char>& bytes) {
  for (size_t sent = 0; sent < bytes.size();) {
    const size_t left = bytes.size() - sent;
    const auto send = left <= kSmallUpload    ? upload_some<kSmallUpload>
                      : left <= kMediumUpload ? upload_some<kMediumUpload>
                                              : upload_some<kLargeUpload>;
    sent += send(job, to + sent, bytes.data() + sent, left);
  }
}

size_t Setup::workspace_bytes(const gmm_launch& launch) {
  const gmm_gemm& gemm = launch.work.gemm;
  const size_t groups = gemm.groups;
  size_t bytes = own_bytes(gemm);
  for (const gmm_gemm* output = &gemm; output; output = output->next_output) {
    for (const gmm_operand* operand : {&output->a, &output->b, &output->d}) {
      if (operand->list) bytes += padded(list_length(gemm) * kListEntryBytes);
    }
    bytes += padded(host_bytes(output->b.addresses, list_length(gemm)));
  }
  if (const gmm_segments* segments = gemm.segments) {
    bytes += padded(host_bytes(segments->ids, segments->has_ids_per_row ? gemm.shape.m : groups)) +
             padded(host_bytes(segments->ranks, segments->adapters)) +
             padded(host_bytes(segments->scales, segments->adapters));
  }
  if (gemm.epilogue.bias.list) bytes += padded(groups * sizeof(gmm_matrix));
  if (gemm.shapes) bytes += padded(groups * sizeof(gmm_shape));
  if (gemm.offsets.data && !gemm.offsets.on_device) bytes += padded(groups * sizeof(int32_t));
  return bytes;
}

const void* Setup::upload_bytes(const void* table, size_t bytes) {
  const size_t offset = tables_.size();
  tables_.resize(offset + padded(bytes));
  std::memcpy(tables_.data() + offset, table, bytes);
  return static_cast<char*>(job_.launch.workspace) + offset;
}

Operand Setup::operand(const gmm_operand& operand, Ragged ragged) {
  if (operand.list) return {{}, 0, 0, upload(operand.list, list_length(job_.gemm()))};
  const int64_t start_stride = ragged == Ragged::kRows   ? operand.first.row_stride
                               : ragged == Ragged::kCols ? operand.first.col_stride
                                                         : 0;
  return {operand.first, operand.group_stride, start_stride, nullptr};
}

Output Setup::output(bool with_d) {
  const gmm_gemm& gemm = job_.gemm();
  const gmm_epilogue& epilogue = gemm.epilogue;
  expect_dtype(gemm.d.format.element, kDtypeSet<bf16, f16, f32> | job_.kernel.outputs,
               "the output");
  expect_dtype(epilogue.bias.format.element, kDtypeSet<bf16, f16, f32>, "the bias");
  return {with_d ? operand(gemm.d, raggedness(gemm.form).d) : Operand{},
          operand(epilogue.bias, Ragged::kNone),
          epilogue.alpha,
          epilogue.has_bias ? int(gemm.groups) : 0,
          gemm.d.format.element == GMM_F32,
          epilogue.bias.format.element == GMM_F32,
          epilogue.accumulate != 0};
}

gmm_table Setup::table(const gmm_table& table, size_t count) {
  const size_t bytes = host_bytes(table, count);
  return bytes ? gmm_table{upload_bytes(table.data, bytes), 1, true, table.is_64_bit} : table;
}

TileScheduler Setup::finish(Tiling tiling) {
  // It uploads the last tables, so it must come before `past_tables`.
  const GroupSource groups = with_prefix_sums(finish_without_tiles(), tiling);
  return TileScheduler::open(job_, groups, tiling,
                             past_tables() + padded(prefix_sum_bytes(job_.gemm().groups)));
}

GroupSource Setup::with_prefix_sums(GroupSource groups, Tiling tiling) const {
  groups.prefix_sums = compute_prefix_sums(job_, groups, tiling, past_tables());
  return groups;
}

GroupSource Setup::finish_without_tiles() {
  const gmm_gemm& gemm = job_.gemm();
  const gmm_epilogue& epilogue = gemm.epilogue;
  GroupSource source{};
  source.shape = gemm.shape;
  source.offsets = gemm.offsets;
  source.starts =
      gemm.offsets.has_start ? static_cast<const int*>(gemm.offsets.data) - 1 : job_.starts;
  source.groups = gemm.groups;
  source.ragged_rows = gemm.form == GMM_RAGGED_ROWS;
  source.ragged_k = gemm.form == GMM_RAGGED_K;
  source.writes_tail = source.ragged_rows && !epilogue.accumulate && !epilogue.keep_tail;
  source.writes_zero_k_tiles =
      (!epilogue.accumulate || epilogue.has_bias) && !job_.skips_zero_k_tiles;
  if (gemm.shapes) source.shapes = upload(gemm.shapes, gemm.groups);
  if (gemm.offsets.on_device || gemm.segments) {
    source.saw_bad_offsets = job_.bad_offsets_flag();
  }
  if (gemm.offsets.data && !gemm.offsets.on_device) {
    source.offsets.data = upload(static_cast<const int32_t*>(gemm.offsets.data), gemm.groups);
  }

  if (tables_.size() + own_bytes(gemm) > workspace_bytes(job_.launch)) {
    throw std::logic_error("a kernel uploaded more tables than its workspace holds");
  }
  send_tables(job_, static_cast<char*>(job_.launch.workspace), tables_);
  return source;
}

void preload_setup() {
  preload(upload_kernel<kSmallUpload>);
  preload(upload_kernel<kMediumUpload>);
  preload(upload_kernel<kLargeUpload>);
  preload_prefix_sums();
  TileScheduler::preload();
}

}  // namespace groupmm
