// The host does not know the groups' lengths, so it makes room for as many partials as there can
// be. Group g's begin at g + start / split_k, and those that it does not need have K = 0.
#include "split_k.cuh"

#include <algorithm>

namespace groupmm {
namespace {

constexpr int kSumThreads = 256, kSumCtasPerSm = 2, kLoadsInFlight = 32;

// Where a group's partials are.
struct Partials {
  int first, count;
};

struct SplitParams {
  GroupSource groups;
  int split_k, partials;
  int* ends;  // the offsets of the splits
  Partials* of_group;
};

// One warp, since only few groups are ever split.
__global__ void __launch_bounds__(kWarpSize)
    split_kernel(GROUPMM_GRID_CONSTANT SplitParams params) {
  const GroupSource& source = params.groups;
  pdl_launch_dependents();
  pdl_wait();
  GroupChunk chunk;
  chunk.open(source);
  for (int passed = 0; passed < source.groups; passed += kWarpSize) {
    chunk.advance(source, {1, 1, 1});
    const int group = chunk.index, start = chunk.group.start, length = chunk.group.k;
    if (group >= source.groups) continue;
    // A group's splits are about equally long, so that none holds the others up.
    const int even = ceil_div(max(length, 1), max(ceil_div(length, params.split_k), 1));
    const int split_length = round_up(even, GMM_SPLIT_K_MULTIPLE);
    const int first = group + start / params.split_k;
    const int end =
        group + 1 < source.groups ? group + 1 + (start + length) / params.split_k : params.partials;
    params.of_group[group] = {first, ceil_div(length, split_length)};
    for (int partial = first, done = 0; partial < end; ++partial) {
      done += min(split_length, length - done);
      params.ends[partial] = start + done;
    }
  }
}

struct SumParams {
  gmm_stack partial;
  const Partials* of_group;
  Output output;
  int groups, m, n;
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
  const int64_t elements = int64_t(params.groups) * params.m * params.n;
  pdl_wait();
  for (int64_t i = blockIdx.x * kSumThreads + threadIdx.x; i < elements;
       i += gridDim.x * kSumThreads) {
    const int64_t flat_row = i / params.n;
    const int group = flat_row / params.m, row = flat_row % params.m, col = i % params.n;
    const Partials partials = params.of_group[group];
    if (partials.count == 0 && !params.writes_zero_k_tiles) continue;
    const float* first = static_cast<const float*>(partial.first.data) +
                         partials.first * partial.group_stride + row * partial.first.row_stride +
                         col;
    const float total = sum_partials(first, partial.group_stride, partials.count);
    const Tile whole{group, 0, {0}, partials.count, 0, params.m, 0, params.n};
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
  int* ends;
  Partials* of_group;
  size_t bytes;

  Plan(const gmm_launch& launch, const Kernel& kernel) : splits(launch), bytes(0) {
    const gmm_gemm& whole = launch.work.gemm;
    gmm_gemm& gemm = splits.work.gemm;
    const auto take = [&](size_t size) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(launch.workspace) + bytes;
      bytes += round_up<size_t>(size, GMM_WORKSPACE_ALIGNMENT);
      return reinterpret_cast<void*>(address);
    };
    constexpr int kVector = 8;  // so that every kernel can store whole ones
    const int64_t stride = round_up(whole.shape.n, kVector), area = whole.shape.m * stride;
    gemm.groups = whole.groups + whole.shape.k / whole.split_k;
    take(Setup::workspace_bytes(launch));
    ends = static_cast<int*>(take(gemm.groups * sizeof(int)));
    of_group = static_cast<Partials*>(take(whole.groups * sizeof(Partials)));
    gemm.offsets = {ends, 1, true};
    gemm.d = {{GMM_F32}, {take(gemm.groups * area * sizeof(float)), stride, 1}, area};
    gemm.d.layout = GMM_ROW_MAJOR;
    gemm.d.alignment_bytes = kVector * sizeof(float);
    gemm.epilogue = {/*alpha=*/1};
    gemm.epilogue.bias.format = whole.epilogue.bias.format;
    gemm.split_k = 0;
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
  enqueue(job, split_kernel, {1, kWarpSize},
          SplitParams{groups, int(whole.split_k), int(splits.groups), plan.ends, plan.of_group});

  kernel.launch(
      {plan.splits, job.kernel, job.queue, /*skips_zero_k_tiles=*/true, nullptr, job.known});

  const int64_t elements = int64_t(whole.groups) * whole.shape.m * whole.shape.n;
  const unsigned ctas = std::clamp<int64_t>(ceil_div<int64_t>(elements, kSumThreads), 1,
                                            job.resident_ctas(kSumCtasPerSm));
  enqueue(job, sum, {ctas, kSumThreads},
          SumParams{{splits.d.first, splits.d.group_stride},
                    plan.of_group,
                    output,
                    groups.groups,
                    whole.shape.m,
                    whole.shape.n,
                    groups.writes_zero_k_tiles});
}

void preload_split_k() {
  preload(split_kernel);
  for (const gmm_dtype input : {GMM_BF16, GMM_F16, GMM_F32}) preload(sum_kernel_for(input));
}

}  // namespace groupmm
