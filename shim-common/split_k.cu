// The host does not know the groups' lengths, so it makes room for as many partials as there can
// be. Those that are not needed have K = 0.
#include "split_k.cuh"

#include <algorithm>

namespace groupmm {
namespace {

constexpr int kSumThreads = 256, kSumCtasPerSm = 2, kLoadsInFlight = 32;

// Where a group's partials are.
struct Partials {
  int group, first, count;
};

// They lie in the workspace.
struct Tables {
  int* ends;       // the offsets of the splits
  Partials* sums;  // for each group that is split
  int* sum_count;
  int *starts, *starts_of_whole;  // with `hot_splits`: of the splits, and of the groups
};

struct SplitParams {
  GroupSource groups;
  int split_k, partials;
  Tables tables;
};

// A group's splits are about equally long, so that none holds the others up.
__device__ int split_length(int length, int splits) {
  return round_up(ceil_div(max(length, 1), max(splits, 1)), GMM_SPLIT_K_MULTIPLE);
}

// Calls `visit` with the whole warp, for each chunk. Lanes past the last group have K = 0.
template <class Visit>
__device__ void for_each_chunk(const GroupSource& source, Visit visit) {
  GroupChunk chunk;
  chunk.open(source);
  for (int passed = 0; passed < source.groups; passed += kWarpSize) {
    chunk.advance(source, {1, 1, 1});
    visit(chunk.index, chunk.group.start, chunk.group.k);
  }
}

// Splits every group. Group g's partials begin at g + start / split_k. One warp does it, since
// there are few groups.
__global__ void __launch_bounds__(kWarpSize)
    split_kernel(GROUPMM_GRID_CONSTANT SplitParams params) {
  const GroupSource& source = params.groups;
  const Tables& tables = params.tables;
  pdl_launch_dependents();
  pdl_wait();
  if (lane() == 0) *tables.sum_count = source.groups;
  for_each_chunk(source, [&](int group, int start, int length) {
    if (group >= source.groups) return;
    const int each = split_length(length, ceil_div(length, params.split_k));
    const int first = group + start / params.split_k;
    const int end =
        group + 1 < source.groups ? group + 1 + (start + length) / params.split_k : params.partials;
    tables.sums[group] = {group, first, ceil_div(length, each)};
    for (int partial = first, done = 0; partial < end; ++partial) {
      done += min(each, length - done);
      tables.ends[partial] = start + done;
    }
  });
}

__device__ int running_sum(int value) {
  return scan_warp(value, [](int a, int b) { return a + b; });
}

// Shares all partials among the hot groups by their lengths, and leaves those groups empty in the
// launch for the others. Without a hot group, it reads the offsets only once.
__global__ void __launch_bounds__(kWarpSize)
    split_hot_kernel(GROUPMM_GRID_CONSTANT SplitParams params) {
  const GroupSource& source = params.groups;
  const Tables& tables = params.tables;
  pdl_launch_dependents();
  pdl_wait();
  int total = 0, longest = 0;
  for_each_chunk(source, [&](int group, int, int length) {
    if (group < source.groups) tables.starts_of_whole[group] = 0;
    total += length;
    longest = max(longest, length);
  });
  total = of_last_lane(running_sum(total));
  const auto is_hot = [&](int length) { return int64_t(length) * params.partials > total; };

  int sums = 0, partials = 0, end = 0;
  if (first_lane_with(is_hot(longest)) >= 0) {
    int hot = 0;
    for_each_chunk(source, [&](int, int, int length) { hot += is_hot(length) ? length : 0; });
    hot = max(of_last_lane(running_sum(hot)), 1);
    for_each_chunk(source, [&](int group, int start, int length) {
      const int share = is_hot(length) ? int64_t(min(length, hot)) * params.partials / hot : 0;
      const int each = split_length(length, share), wanted = share ? ceil_div(length, each) : 0;
      const int first = partials + running_sum(wanted) - wanted;
      // They all fit, unless the caller has changed the offsets meanwhile.
      const int count = first + wanted <= params.partials ? wanted : 0;
      const int sums_end = sums + running_sum(count > 0);
      if (count > 0) {
        tables.starts_of_whole[group] = end = start + length;
        tables.sums[sums_end - 1] = {group, first, count};
      }
      for (int i = 0; i < count; ++i) {
        tables.starts[first + i] = start;
        tables.ends[first + i] = i + 1 < count ? start + (i + 1) * each : end;
      }
      sums = of_last_lane(sums_end);
      partials += of_last_lane(running_sum(count));
    });
    end = of_last_lane(scan_warp(end, [](int a, int b) { return max(a, b); }));
  }
  if (lane() == 0) *tables.sum_count = sums;
  for (int unused = partials + lane(); unused < params.partials; unused += kWarpSize) {
    tables.starts[unused] = tables.ends[unused] = end;
  }
}

struct SumParams {
  gmm_stack partial;
  Tables tables;
  Output output;
  int m, n;
  bool writes_zero_k_tiles;
};

__device__ float sum_partials(const float* first, int64_t stride, int count) {
  float total = 0;
  for (int done = 0; done < count; done += kLoadsInFlight) {
    float loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      loaded[i] = done + i < count ? first[(done + i) * stride] : 0;
    }
#pragma unroll
    for (const float value : loaded) total += value;
  }
  return total;
}

template <class Input>
__global__ void __launch_bounds__(kSumThreads, kSumCtasPerSm)
    sum_kernel(GROUPMM_GRID_CONSTANT SumParams params) {
  const gmm_stack& partial = params.partial;
  const Output& output = params.output;
  pdl_wait();
  const int64_t elements = int64_t(*params.tables.sum_count) * params.m * params.n;
  for (int64_t i = blockIdx.x * kSumThreads + threadIdx.x; i < elements;
       i += gridDim.x * kSumThreads) {
    const int64_t flat_row = i / params.n;
    const int row = flat_row % params.m, col = i % params.n;
    const Partials partials = params.tables.sums[flat_row / params.m];
    if (partials.count == 0 && !params.writes_zero_k_tiles) continue;
    const float* first = static_cast<const float*>(partial.first.data) +
                         partials.first * partial.group_stride + row * partial.first.row_stride +
                         col;
    const float total = sum_partials(first, partial.group_stride, partials.count);
    const Tile whole{partials.group, 0, {0}, partials.count, 0, params.m, 0, params.n};
    const float value = fmaf(output.scale(whole), total, output.bias_at<Input>(whole, col));
    output.visit<Input>(whole, [&](auto d) { output.put(d(row, col), value); });
  }
}

auto sum_kernel_for(gmm_dtype input) {
  if (input == GMM_BF16) return sum_kernel<bf16>;
  if (input == GMM_F16) return sum_kernel<f16>;
  expect_dtype(input, kDtypeSet<f32>, "the inputs of split-K");
  return sum_kernel<f32>;
}

// What follows the launch's own tables in its workspace.
struct Plan {
  gmm_launch splits;
  gmm_launch unsplit;  // with `hot_splits`, for the other groups
  Tables tables;
  int most_sums;
  size_t bytes;

  Plan(const gmm_launch& launch, const Kernel& kernel)
      : splits(launch), unsplit(launch), tables{}, bytes(0) {
    const gmm_gemm& whole = launch.work.gemm;
    gmm_gemm& gemm = splits.work.gemm;
    const auto take = [&](size_t size) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(launch.workspace) + bytes;
      bytes += round_up<size_t>(size, GMM_WORKSPACE_ALIGNMENT);
      return reinterpret_cast<void*>(address);
    };
    const auto take_ints = [&](size_t count) {
      return static_cast<int*>(take(count * sizeof(int)));
    };
    constexpr int kVector = 8;  // so that every kernel can store whole ones
    const int64_t stride = round_up(whole.shape.n, kVector), area = whole.shape.m * stride;
    gemm.groups = whole.split_k ? whole.groups + whole.shape.k / whole.split_k : whole.hot_splits;
    most_sums = std::min(whole.groups, gemm.groups);
    take(Setup::workspace_bytes(launch));
    tables.ends = take_ints(gemm.groups);
    tables.sums = static_cast<Partials*>(take(most_sums * sizeof(Partials)));
    tables.sum_count = take_ints(1);
    if (whole.hot_splits) {
      tables.starts = take_ints(gemm.groups);
      tables.starts_of_whole = take_ints(whole.groups);
      unsplit.work.gemm.hot_splits = 0;
      unsplit.workspace = take(kernel.workspace_bytes(unsplit));
    }
    gemm.offsets = {tables.ends, 1, true};
    gemm.d = {{GMM_F32}, {take(gemm.groups * area * sizeof(float)), stride, 1}, area};
    gemm.d.layout = GMM_ROW_MAJOR;
    gemm.d.alignment_bytes = kVector * sizeof(float);
    gemm.epilogue = {/*alpha=*/1};
    gemm.epilogue.bias.format = whole.epilogue.bias.format;
    gemm.split_k = gemm.hot_splits = 0;
    splits.workspace = take(kernel.workspace_bytes(splits));
  }
};

}  // namespace

size_t split_k_workspace_bytes(const gmm_launch& launch, const Kernel& kernel) {
  return Plan(launch, kernel).bytes;
}

void launch_split_k(const Job& job, const Kernel& kernel) {
  const Plan plan(job.launch, kernel);
  const gmm_gemm &whole = job.gemm(), &splits = plan.splits.work.gemm;
  const auto sum = sum_kernel_for(whole.a.format.element);
  Setup setup(job);
  const Output output = setup.output();
  const GroupSource groups = setup.finish_without_tiles();
  const Tables& tables = plan.tables;
  enqueue(job, whole.hot_splits ? split_hot_kernel : split_kernel, {1, kWarpSize},
          SplitParams{groups, int(whole.split_k), int(splits.groups), tables});

  if (whole.hot_splits) {
    kernel.launch({plan.unsplit, job.kernel, job.queue, /*skips_zero_k_tiles=*/false,
                   tables.starts_of_whole, job.known});
  }
  kernel.launch(
      {plan.splits, job.kernel, job.queue, /*skips_zero_k_tiles=*/true, tables.starts, job.known});

  const int64_t elements = int64_t(plan.most_sums) * whole.shape.m * whole.shape.n;
  const unsigned ctas = std::clamp<int64_t>(ceil_div<int64_t>(elements, kSumThreads), 1,
                                            job.resident_ctas(kSumCtasPerSm));
  enqueue(job, sum, {ctas, kSumThreads},
          SumParams{{splits.d.first, splits.d.group_stride},
                    tables,
                    output,
                    whole.shape.m,
                    whole.shape.n,
                    groups.writes_zero_k_tiles});
}

void preload_split_k() {
  preload(split_kernel);
  preload(split_hot_kernel);
  for (const gmm_dtype input : {GMM_BF16, GMM_F16, GMM_F32}) preload(sum_kernel_for(input));
}

}  // namespace groupmm
