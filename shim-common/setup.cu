#include "setup.cuh"

#include <algorithm>
#include <cstring>

#include "flags.cuh"
#include "prefix_sums.cuh"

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

// Lanes that read different parameters take turns, so the words are spread over many blocks.
template <size_t kBytes>
__global__ void upload_kernel(GROUPMM_IN_PLACE Upload<kBytes> upload) {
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
  const unsigned blocks = std::min(ceil_div<unsigned>(upload.count, kWarpSize), job.launch.sms);
  enqueue(job, upload_kernel<kBytes>, {blocks, kWarpSize}, upload);
  return bytes;
}

void send_tables(const Job& job, char* to, const std::vector<char>& bytes) {
  for (size_t sent = 0; sent < bytes.size();) {
    const size_t left = bytes.size() - sent;
    const auto send = left <= kSmallUpload    ? upload_some<kSmallUpload>
                      : left <= kMediumUpload ? upload_some<kMediumUpload>
                                              : upload_some<kLargeUpload>;
    sent += send(job, to + sent, bytes.data() + sent, left);
  }
}

// How many matrices a list has. Only `b` can be one among segments.
size_t list_length(const gmm_launch& launch) {
  return launch.segments ? launch.segments->adapters : launch.groups;
}

size_t host_bytes(const gmm_table& table, size_t count) {
  return table.data && !table.on_device ? count * (table.is_64_bit ? 8 : 4) : 0;
}

// What follows the staged tables: any milestones, and then the tile source's memory.
size_t own_bytes(const gmm_launch& launch) {
  return padded(prefix_sum_bytes(launch.groups)) + TileScheduler::scratch_bytes(launch);
}

}  // namespace

size_t Setup::workspace_bytes(const gmm_launch& launch) {
  const size_t groups = launch.groups;
  size_t bytes = own_bytes(launch);
  for (const gmm_launch* slice = &launch; slice; slice = slice->next_slice) {
    for (const gmm_operand* operand : {&slice->a, &slice->b, &slice->d}) {
      if (operand->list) bytes += padded(list_length(launch) * kListEntryBytes);
    }
    bytes += padded(host_bytes(slice->addresses, list_length(launch)));
  }
  if (const gmm_segments* segments = launch.segments) {
    bytes +=
        padded(host_bytes(segments->ids, segments->has_ids_per_row ? launch.shape.m : groups)) +
        padded(host_bytes(segments->ranks, segments->adapters)) +
        padded(host_bytes(segments->scales, segments->adapters));
  }
  if (launch.bias.list) bytes += padded(groups * sizeof(gmm_matrix));
  if (launch.shapes) bytes += padded(groups * sizeof(gmm_shape));
  if (launch.offsets.data && !launch.offsets.on_device) bytes += padded(groups * sizeof(int32_t));
  return bytes;
}

const void* Setup::upload_bytes(const void* table, size_t bytes) {
  const size_t offset = staged_.size();
  staged_.resize(offset + padded(bytes));
  std::memcpy(staged_.data() + offset, table, bytes);
  return static_cast<char*>(job_.launch.workspace) + offset;
}

Operand Setup::operand(const gmm_operand& operand, Ragged ragged) {
  if (operand.list) return {{}, 0, 0, upload(operand.list, list_length(job_.launch))};
  const int64_t start_stride = ragged == Ragged::kRows   ? operand.first.row_stride
                               : ragged == Ragged::kCols ? operand.first.col_stride
                                                         : 0;
  return {operand.first, operand.group_stride, start_stride, nullptr};
}

Output Setup::output(bool with_d) {
  const gmm_launch& launch = job_.launch;
  return {with_d ? operand(launch.d, raggedness(launch.form).d) : Operand{},
          operand(launch.bias, Ragged::kNone),
          launch.alpha,
          launch.has_bias ? int(launch.groups) : 0,
          launch.output == GMM_F32,
          launch.bias_dtype == GMM_F32,
          launch.accumulate != 0};
}

gmm_table Setup::table(const gmm_table& table, size_t count) {
  const size_t bytes = host_bytes(table, count);
  return bytes ? gmm_table{upload_bytes(table.data, bytes), 1, true, table.is_64_bit} : table;
}

TileScheduler Setup::finish(Tiling tiling) {
  // It stages the last tables, so it must come before `past_tables`.
  const GroupSource groups = with_prefix_sums(finish_without_tiles(), tiling);
  return TileScheduler::open(job_, groups, tiling,
                             past_tables() + padded(prefix_sum_bytes(job_.launch.groups)));
}

GroupSource Setup::with_prefix_sums(GroupSource groups, Tiling tiling) const {
  groups.prefix_sums = compute_prefix_sums(job_, groups, tiling, past_tables());
  return groups;
}

GroupSource Setup::finish_without_tiles() {
  const gmm_launch& launch = job_.launch;
  GroupSource source{};
  source.shape = launch.shape;
  source.offsets = launch.offsets;
  source.groups = launch.groups;
  source.ragged_rows = launch.form == GMM_RAGGED_ROWS;
  source.ragged_k = launch.form == GMM_RAGGED_DEPTH;
  source.writes_tail = source.ragged_rows && !launch.accumulate && !launch.keep_tail;
  source.writes_zero_k_tiles = (!launch.accumulate || launch.has_bias) && !job_.skips_zero_k_tiles;
  if (launch.shapes) source.shapes = upload(launch.shapes, launch.groups);
  if (launch.offsets.on_device || launch.segments) {
    source.saw_bad_offsets = bad_offsets_flag(job_.queue.device);
  }
  if (launch.offsets.data && !launch.offsets.on_device) {
    source.offsets.data = upload(static_cast<const int32_t*>(launch.offsets.data), launch.groups);
  }

  if (staged_.size() + own_bytes(launch) > workspace_bytes(launch)) {
    throw std::logic_error("a kernel staged more tables than its workspace holds");
  }
  send_tables(job_, static_cast<char*>(launch.workspace), staged_);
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
