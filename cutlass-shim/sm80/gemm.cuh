// The persistent mma.sync kernel for sm80 and later: its loop over tiles, and its launch.
#pragma once

#include "epilogue.cuh"
#include "mainloop.cuh"
#include "registry.cuh"
#include "setup.cuh"

namespace groupmm::sm80 {

template <class Input_, int kBlockM_, int kBlockN_, int kBlockK_, int kStages_>
struct Config {
  using Input = Input_;
  static constexpr int kBlockM = kBlockM_, kBlockN = kBlockN_, kBlockK = kBlockK_;
  static constexpr int kStages = kStages_;
  static_assert(kBlockM % 64 == 0, "a warp has 64 rows");
  // A warp has 64 x 64 accumulators, but a CTA has a warp for each of an SM's four tensor cores.
  static constexpr int kWarps = std::max(4, kBlockM / 64 * (kBlockN / 64));
  static constexpr int kWarpsM = kBlockM / 64, kWarpsN = kWarps / kWarpsM, kWarpsK = 1;
  static_assert(kBlockN % (32 * kWarpsN) == 0, "a warp has a multiple of 32 columns");
  static constexpr int kThreads = kWarps * kWarpSize;
  // The stages, and the tile scheduler's state.
  static constexpr int kSharedBytes =
      kStages * (kBlockM + kBlockN) * kBlockK * sizeof(Input) + 2304;
};

struct Params {
  TileScheduler tiles;
  Operand a, b;
  Output output;
  bool has_aligned_rows;  // see Epilogue::store
};

// While some warps still store one tile, the next is being loaded and a third is being scheduled.
constexpr int kTileStages = 3;

template <class Config>
struct SharedStorage {
  alignas(128) char stages[Mainloop<Config, true, true>::kBytes];
  Tile tiles[kTileStages];
  SchedulerState states[kWarpSize];  // not in registers, which every thread would pay for
};

template <class Config, bool kAKMajor, bool kBKMajor>
__global__ void __launch_bounds__(Config::kThreads, 1)
    gemm_kernel(GROUPMM_GRID_CONSTANT Params params) {
  static_assert(sizeof(SharedStorage<Config>) <= Config::kSharedBytes);
  extern __shared__ __align__(128) char memory[];
  SharedStorage<Config>& shared = *reinterpret_cast<SharedStorage<Config>*>(memory);
  Mainloop<Config, kAKMajor, kBKMajor> mainloop(shared.stages);
  const TileScheduler& scheduler = params.tiles;
  const bool schedules = uniform(threadIdx.x) < kWarpSize, is_ragged_k = scheduler.groups.ragged_k;
  SchedulerState& state = shared.states[lane()];
  const auto publish = [&](int stage, const Tile& tile) {
    if (lane() == 0) shared.tiles[stage] = tile;
  };

  pdl_wait();
  if (schedules) publish(0, state.first(scheduler, blockIdx.x));
  __syncthreads();

  // A tile's first loads, and the atomic that claims the next tile, overlap the previous epilogue.
  typename WarpLayout<Config>::Accumulators acc;
  for (int stage = 0, last = -1;; last = stage, stage = (stage + 1) % kTileStages) {
    const Tile& tile = shared.tiles[stage];
    const bool has_tile = uniform(tile.group) >= 0;
    int64_t index = 0;
    if (has_tile) mainloop.start(params.a, params.b, tile);
    if (has_tile && schedules) index = state.fetch_index(scheduler);
    if (last >= 0) {
      const Tile& done = shared.tiles[last];
      Epilogue<Config>(params.output, done, is_ragged_k ? 0 : done.align_skip,
                       mainloop.template spare_stage<typename Epilogue<Config>::Staging>())
          .store(acc, params.has_aligned_rows);
    }
    if (!has_tile) return;

    if (schedules) publish((stage + 1) % kTileStages, state.resolve(scheduler, gridDim.x, index));
    mainloop.multiply(tile, is_ragged_k ? tile.align_skip : 0, acc);
  }
}

template <class Config>
auto kernel_for(bool a_is_k_major, bool b_is_k_major) {
  if (a_is_k_major)
    return b_is_k_major ? gemm_kernel<Config, true, true> : gemm_kernel<Config, true, false>;
  return b_is_k_major ? gemm_kernel<Config, false, true> : gemm_kernel<Config, false, false>;
}

template <class Config>
void launch(const Job& job) {
  const gmm_gemm& gemm = job.gemm();
  const Raggedness ragged = raggedness(gemm.form);
  Setup setup(job);
  Params params{};
  params.a = setup.operand(gemm.a, ragged.a);
  params.b = setup.operand(gemm.b, ragged.b);
  params.output = setup.output();
  params.has_aligned_rows =
      gemm.d.layout == GMM_ROW_MAJOR && gemm.d.alignment_bytes >= kVectorBytes;

  // If an operand's contiguous dimension is the ragged one, a group may start at any address. It is
  // then loaded from the 16-byte boundary before its start.
  const auto is_ragged_contiguous = [](const gmm_operand& operand, Ragged along) {
    return along == (operand.layout == GMM_ROW_MAJOR ? Ragged::kCols : Ragged::kRows);
  };
  Tiling tiling{Config::kBlockM, Config::kBlockN, WarpLayout<Config>::kTiledMmaM};
  if (is_ragged_contiguous(gemm.a, ragged.a) || is_ragged_contiguous(gemm.b, ragged.b)) {
    tiling.start_alignment = kVectorBytes / sizeof(typename Config::Input);
  }
  params.tiles = setup.finish(tiling);

  const auto kernel =
      kernel_for<Config>(gemm.a.layout == GMM_ROW_MAJOR, gemm.b.layout == GMM_COLUMN_MAJOR);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             Config::kSharedBytes),
        "reserving shared memory");
  int per_sm;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, kernel, Config::kThreads,
                                                      Config::kSharedBytes),
        "sizing the grid");
  enqueue(job, kernel, {job.resident_ctas(per_sm), Config::kThreads, Config::kSharedBytes}, params);
}

template <class Config>
void preload() {
  for (const bool a_is_k_major : {false, true}) {
    for (const bool b_is_k_major : {false, true}) {
      groupmm::preload(kernel_for<Config>(a_is_k_major, b_is_k_major));
    }
  }
}

// One kernel, for all four layouts. The MACs per cycle are fitted to times on an H100.
template <class Config>
Kernel instance(unsigned macs_per_cycle) {
  using Input = typename Config::Input;
  constexpr bool kIsTf32 = std::is_same_v<Input, f32>;
  const gmm_shape tile{Config::kBlockM, Config::kBlockN, Config::kBlockK};
  const std::string name = "sm80_" + (kIsTf32 ? "tf32" : name_of<Input>()) + "_" + name_of(tile);
  Kernel kernel = describe_gemm<Input>(name, tile, macs_per_cycle);
  kernel.outputs = kDtypeSet<Input, f32>;
  kernel.features = kAllForms | kLinearEpilogue | GMM_TAKES_OPERAND_LISTS | GMM_TAKES_SPLIT_K;
  kernel.is_tuned = kernel.trims_rows = true;
  kernel.uses_tf32 = kIsTf32;
  kernel.row_overhead = 150;  // A tile with few rows still has much of a whole one's work.
  kernel.alignment_bytes = kVectorBytes;
  kernel.a.max_leading_dimension_bytes = kernel.b.max_leading_dimension_bytes = UINT32_MAX;
  kernel.shared_bytes = Config::kSharedBytes;
  kernel.launch = launch<Config>;
  kernel.preload = preload<Config>;
  return kernel;
}

}  // namespace groupmm::sm80
