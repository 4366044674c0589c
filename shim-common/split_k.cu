// The host does not know the groups' lengths, so it makes a slot for as many pieces as there can
// be. Group g's slots begin at g + start / depth, and those that it does not need stay empty.
#include "split_k.cuh"

#include <algorithm>

namespace groupmm {
namespace {

constexpr int kSumThreads = 256, kSumBlocksPerSm = 2, kLoadsInFlight = 32;

// The slots that hold a group's pieces.
struct Slots {
  int first, count;
};

struct CutParams {
  GroupSource groups;
  int depth, slots;
  int* ends;  // of each slot
  Slots* of_group;
};

// One warp, since only few groups are ever cut.
__global__ void __launch_bounds__(kWarpSize) cut_kernel(GROUPMM_IN_PLACE CutParams params) {
  const GroupSource& source = params.groups;
  pdl_launch_dependents();
  pdl_wait();
  GroupChunk chunk;
  chunk.open(source);
  for (int passed = 0; passed < source.groups; passed += kWarpSize) {
    chunk.advance(source, {1, 1, 1});
    const int group = chunk.index, start = chunk.group.start, length = chunk.group.k;
    if (group >= source.groups) continue;
    // A group's pieces are about equally long, so that none holds the others up.
    const int even = ceil_div(max(length, 1), max(ceil_div(length, params.depth), 1));
    const int depth = round_up(even, GMM_PIECE_GRANULE);
    const int first = group + start / params.depth;
    const int end =
        group + 1 < source.groups ? group + 1 + (start + length) / params.depth : params.slots;
    params.of_group[group] = {first, ceil_div(length, depth)};
    for (int slot = first, cut = 0; slot < end; ++slot) {
      cut += min(depth, length - cut);
      params.ends[slot] = start + cut;
    }
  }
}

struct SumParams {
  gmm_operand partial;
  const Slots* of_group;
  Output output;
  int groups, rows, cols;
  bool writes_zero_k_tiles;
};

__device__ float sum_slots(const float* first, int64_t stride, int count) {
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
__global__ void __launch_bounds__(kSumThreads, kSumBlocksPerSm)
    sum_kernel(GROUPMM_IN_PLACE SumParams params) {
  const gmm_operand& partial = params.partial;
  const Output& output = params.output;
  const int64_t elements = int64_t(params.groups) * params.rows * params.cols;
  pdl_wait();
  for (int64_t i = blockIdx.x * kSumThreads + threadIdx.x; i < elements;
       i += gridDim.x * kSumThreads) {
    const int64_t line = i / params.cols;
    const int group = line / params.rows, row = line % params.rows, col = i % params.cols;
    const Slots slots = params.of_group[group];
    if (slots.count == 0 && !params.writes_zero_k_tiles) continue;
    const float* first = static_cast<const float*>(partial.first.data) +
                         slots.first * partial.group_stride + row * partial.first.row_stride + col;
    const float total = sum_slots(first, partial.group_stride, slots.count);
    const Tile whole{group, 0, {0}, slots.count, 0, params.rows, 0, params.cols};
    const float value = fmaf(output.scale(whole), total, output.bias_at<Input>(whole, col));
    output.visit<Input>(whole, [&](auto d) { output.put(d(row, col), value); });
  }
}

auto sum_kernel_for(gmm_dtype input) {
  return input == GMM_BF16  ? sum_kernel<bf16>
         : input == GMM_F16 ? sum_kernel<f16>
                            : sum_kernel<f32>;
}

// What follows the launch's own tables in its workspace.
struct Plan {
  gmm_launch pieces;
  int* ends;
  Slots* of_group;
  size_t bytes;

  Plan(const gmm_launch& launch, const Launcher& product) : pieces(launch), bytes(0) {
    const auto take = [&](size_t size) {
      const uintptr_t address = reinterpret_cast<uintptr_t>(launch.workspace) + bytes;
      bytes += round_up<size_t>(size, GMM_WORKSPACE_ALIGNMENT);
      return reinterpret_cast<void*>(address);
    };
    constexpr int kVector = 8;  // so that every kernel can store whole ones
    const int64_t line = round_up(launch.shape.n, kVector), area = launch.shape.m * line;
    pieces.groups = launch.groups + launch.shape.k / launch.piece_depth;
    take(Setup::workspace_bytes(launch));
    ends = static_cast<int*>(take(pieces.groups * sizeof(int)));
    of_group = static_cast<Slots*>(take(launch.groups * sizeof(Slots)));
    pieces.offsets = {ends, 1, true};
    pieces.d = {{take(pieces.groups * area * sizeof(float)), line, 1},
                area,
                nullptr,
                GMM_ROW_MAJOR,
                kVector * sizeof(float)};
    pieces.output = GMM_F32;
    pieces.alpha = 1;
    pieces.bias = {};
    pieces.has_bias = pieces.accumulate = pieces.piece_depth = 0;
    pieces.workspace = take(product.workspace_bytes(pieces));
  }
};

}  // namespace

size_t split_k_workspace_bytes(const gmm_launch& launch, const Launcher& product) {
  return Plan(launch, product).bytes;
}

void launch_split_k(const Job& job, const Launcher& product) {
  const gmm_launch& launch = job.launch;
  const Plan plan(launch, product);
  Setup setup(job);
  const Output output = setup.output();
  const GroupSource groups = setup.finish_without_tiles();
  enqueue(job, cut_kernel, {1, kWarpSize},
          CutParams{groups, int(launch.piece_depth), int(plan.pieces.groups), plan.ends,
                    plan.of_group});

  product.launch({plan.pieces, job.kernel, job.queue, /*skips_zero_k_tiles=*/true});

  const int64_t elements = int64_t(launch.groups) * launch.shape.m * launch.shape.n;
  const unsigned blocks = std::clamp<int64_t>(ceil_div<int64_t>(elements, kSumThreads), 1,
                                              job.resident_ctas(kSumBlocksPerSm));
  enqueue(job, sum_kernel_for(launch.input), {blocks, kSumThreads},
          SumParams{plan.pieces.d, plan.of_group, output, groups.groups, launch.shape.m,
                    launch.shape.n, groups.writes_zero_k_tiles});
}

void preload_split_k() {
  preload(cut_kernel);
  for (const gmm_dtype input : {GMM_BF16, GMM_F16, GMM_F32}) preload(sum_kernel_for(input));
}

}  // namespace groupmm
