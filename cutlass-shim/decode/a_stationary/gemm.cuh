// The kernel for short groups with 4-bit weights on Hopper, its host code and its instances.
//
// The consumer warps slice K, and each keeps its slice of A in registers. So they do little but
// dequantise, and a stage is whole columns of B, which lie end to end in memory.
#pragma once

#include "../stream_k/gemm.cuh"
#include "consumer.cuh"
#include "epilogue.cuh"
#include "producer.cuh"

namespace groupmm::decode::a_stationary {

// A line of scales for the longest K, at an f32 for every 32.
constexpr int kZerosBytes = 1024;

template <class Config>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    gemm_kernel(GROUPMM_GRID_CONSTANT Arguments arguments) {
  extern __shared__ __align__(1024) char shared[];
  const Params& params = arguments.params;
  const uint32_t ring = __cvta_generic_to_shared(shared);
  if (threadIdx.x == 0) {
#pragma unroll 1
    for (uint32_t stage = 0; stage < arguments.ring_bytes; stage += arguments.stage_bytes) {
      in_shared<Header>(ring + stage).init(params.warps, arguments.mmas);
    }
  }
  if (threadIdx.x < kZerosBytes / kVectorBytes)
    in_shared<uint4>(ring + arguments.ring_bytes + threadIdx.x * kVectorBytes) = {};
  pdl_wait();
  pdl_launch_dependents();
  const OffsetScheduler scheduler(arguments.scheduler, params, shared + arguments.scheduler_offset);
  const int warp = sm80::uniform(threadIdx.x / kWarpSize);
  const Share share(arguments, scheduler);
  if (warp < params.warps) {
    Consumer<Config>(arguments, ring, warp).run(scheduler, share);
  } else if (warp == params.warps) {
    produce(arguments, share, ring);
  } else {
    finish_tiles<Config>(arguments, share, ring, warp - params.warps - 1);
  }
  const GroupSource& groups = arguments.scheduler.groups;
  if (groups.writes_tail) {
    const Tiles none{};
    Epilogue<Config>(params, scheduler, nullptr, none).zero_rows(scheduler.rows(), groups.shape.m);
  }
}

// The stages have about so many bytes of codes. With twice that, an H100 takes up to 20% longer.
constexpr int kBytesUnderWay = 72 << 10;

// Gives each source its places in a stage, and returns where the last one ends.
inline uint32_t place_sources(const gmm_gemm& gemm, Arguments& arguments) {
  const Params& params = arguments.params;
  const QuantizedB& b = params.quantized;
  const auto of_table = [](const BlockTable& table, int log_cols) {
    return Source{table.data, table.group_bytes, uint32_t(std::max(0, table.row_bytes)), log_cols};
  };
  arguments.sources[kCodes] = {static_cast<const char*>(gemm.b.first.data), params.b.group_stride,
                               uint32_t(b.row_bytes)};
  arguments.sources[kScales] = of_table(b.scales, 0);
  arguments.sources[kZeroPoints] = of_table(b.zero_points, 3);
  const bool are_apart = params.columns.step == 1;
  const int cols = 8 * arguments.mmas * params.columns.step;
  uint32_t end = sizeof(Header);
  for (Source& source : arguments.sources) {
    // A table's lines may begin within a vector, and the ups within a line of zero points.
    const int lines = (cols >> source.log_cols) + (source.log_cols > 0);
    const int lead = &source == &arguments.sources[kCodes] ? 0 : kVectorBytes;
    const uint32_t bytes = round_up<uint32_t>(lead + lines * source.line_bytes, kLineBytes);
    source.places[0] = end;
    source.places[1] = end + are_apart * bytes;
    end = source.places[1] + bytes;
  }
  const Source& codes = arguments.sources[kCodes];
  arguments.second_column = are_apart ? codes.places[1] - codes.places[0] : codes.line_bytes;
  return end;
}

template <class Config>
void launch(const Job& job) {
  const gmm_gemm& gemm = job.gemm();
  Setup setup(job);
  Arguments arguments{params_for<Config>(job, setup, Config::kBlockM)};
  arguments.scheduler = {setup.finish_without_tiles(), gemm.a.row_index};
  Params& params = arguments.params;
  const int slices = std::max(1, ceil_div(gemm.shape.k, Config::kSliceK));
  if (slices > kMostConsumers) throw std::invalid_argument("the registers have no room for this K");
  arguments.slices = slices;
  arguments.mmas = std::max(1, kUsualConsumers / slices);
  params.warps = slices * arguments.mmas;
  params.tiles_across = std::max(1, ceil_div(params.columns.pairs, 8 * arguments.mmas));
  arguments.sums_offset = place_sources(gemm, arguments);
  arguments.stage_bytes = arguments.sums_offset + params.warps * Config::kSumsBytes;

  const int shared_bytes = most_shared_bytes(job);
  const int table_bytes = OffsetScheduler::storage_bytes(arguments.scheduler);
  const int codes_bytes = params.warps * kMmaCols * Config::kSliceK / 2;
  const int stages =
      std::min<int>(std::max(3, kBytesUnderWay / codes_bytes),
                    (shared_bytes - kZerosBytes - table_bytes) / arguments.stage_bytes);
  if (stages < 2) throw std::invalid_argument("shared memory has no room for a tile's stages");
  // One of them must not be two phases ahead of a barrier.
  arguments.epilogue_warps = std::min({4, kWarps - params.warps - 1, stages});
  arguments.ring_bytes = stages * arguments.stage_bytes;
  arguments.scheduler_offset = arguments.ring_bytes + kZerosBytes;
  arguments.costs = Costs::of(params.tiles_across, codes_bytes);
  reserve_shared(gemm_kernel<Config>, shared_bytes);
  const Grid grid{unsigned(params.ctas),
                  unsigned((params.warps + 1 + arguments.epilogue_warps) * kWarpSize),
                  size_t(arguments.scheduler_offset + table_bytes)};
  enqueue(job, gemm_kernel<Config>, grid, arguments);
}

// `weights_per_cycle` is what one SM dequantises and multiplies.
template <class Config>
void add_instances(unsigned weights_per_cycle, std::vector<Kernel>& all) {
  const gmm_shape tile{Config::kBlockM, kMmaCols, Config::kSliceK};
  for (Kernel kernel : describe_quantized<Config>(tile, weights_per_cycle * tile.m, "sm90")) {
    const auto is_fp8 = [](const gmm_format_pair& pair) { return pair.b.element == GMM_E4M3; };
    auto& inputs = kernel.inputs;
    inputs.erase(std::remove_if(inputs.begin(), inputs.end(), is_fp8), inputs.end());
    kernel.features &= ~GMM_TAKES_ANY_BLOCK_COLS;
    kernel.schedule = GMM_N_LOOP;
    kernel.launch = launch<Config>;
    kernel.preload = [] { groupmm::preload(gemm_kernel<Config>); };
    all.push_back(kernel);
  }
}

// Longer slices take a longer K, but fewer rows.
template <class Input>
std::vector<Kernel> kernels(unsigned /*architecture*/) {
  std::vector<Kernel> all;
  add_instances<Config<Input, 2>>(35, all);
  add_instances<Config<Input, 4>>(41, all);
  return all;
}

}  // namespace groupmm::decode::a_stationary
