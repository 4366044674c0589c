// The portable tuned kernel, for sm80 and later: its loop over tiles, and its arguments.
#pragma once

#include "../kernels.cuh"
#include "epilogue.cuh"
#include "pipeline.cuh"
#include "setup.cuh"

namespace groupmm::sm80 {

struct Params {
  TileScheduler tiles;
  Operand a, b;
  Output output;
  bool has_aligned_rows;  // see Epilogue::store
};

// While some warps still store one tile, the next is loaded and the one after it is posted.
constexpr int kTileSlots = 3;

template <class Config>
struct Shared {
  alignas(128) char stages[Pipeline<Config, true, true>::kBytes];
  Tile tiles[kTileSlots];
  SchedulerState cursors[kWarpSize];  // not in registers, which every thread would pay for
};

template <class Config, bool kAAlongDepth, bool kBAlongDepth>
__global__ void __launch_bounds__(Config::kThreads, 1) gemm_kernel(GROUPMM_IN_PLACE Params params) {
  static_assert(sizeof(Shared<Config>) <= Config::kSharedBytes);
  extern __shared__ __align__(128) char memory[];
  Shared<Config>& shared = *reinterpret_cast<Shared<Config>*>(memory);
  Pipeline<Config, kAAlongDepth, kBAlongDepth> pipeline(shared.stages);
  const TileScheduler& source = params.tiles;
  const bool schedules = uniform(threadIdx.x) < kWarpSize, cuts_depth = source.groups.ragged_k;
  SchedulerState& cursor = shared.cursors[lane()];
  const auto post = [&](int slot, const Tile& tile) {
    if (lane() == 0) shared.tiles[slot] = tile;
  };

  pdl_wait();
  if (schedules) post(0, cursor.first(source, blockIdx.x));
  __syncthreads();

  // A tile's first loads, and the ticket for its successor, are under way while the last is stored.
  typename Warps<Config>::Sums sums;
  for (int slot = 0, last = -1;; last = slot, slot = (slot + 1) % kTileSlots) {
    const Tile& tile = shared.tiles[slot];
    const bool has_tile = uniform(tile.group) >= 0;
    int64_t ticket = 0;
    if (has_tile) pipeline.start(params.a, params.b, tile);
    if (has_tile && schedules) ticket = cursor.fetch_index(source);
    if (last >= 0) {
      const Tile& done = shared.tiles[last];
      Epilogue<Config>(params.output, done, cuts_depth ? 0 : done.lead,
                       pipeline.template spare_stage<typename Epilogue<Config>::Scratch>())
          .store(sums, params.has_aligned_rows);
    }
    if (!has_tile) return;

    if (schedules) post((slot + 1) % kTileSlots, cursor.resolve(source, gridDim.x, ticket));
    pipeline.multiply(tile, cuts_depth ? tile.lead : 0, sums);
  }
}

template <class Config>
auto kernel_for(bool a_along_depth, bool b_along_depth) {
  if (a_along_depth)
    return b_along_depth ? gemm_kernel<Config, true, true> : gemm_kernel<Config, true, false>;
  return b_along_depth ? gemm_kernel<Config, false, true> : gemm_kernel<Config, false, false>;
}

}  // namespace groupmm::sm80

namespace groupmm {

template <class Input, int kBlockM, int kBlockN, int kBlockK, int kStages>
void Sm80Gemm<Input, kBlockM, kBlockN, kBlockK, kStages>::launch(const Job& job) {
  const gmm_launch& launch = job.launch;
  const Raggedness ragged = raggedness(launch.form);
  Setup setup(job);
  sm80::Params params{};
  params.a = setup.operand(launch.a, ragged.a);
  params.b = setup.operand(launch.b, ragged.b);
  params.output = setup.output();
  params.has_aligned_rows =
      launch.d.layout == GMM_ROW_MAJOR && launch.d.alignment_bytes >= kVectorBytes;

  // Where the offsets cut a factor's lines, a group is loaded from the chunk in which it begins.
  const auto is_cut = [](const gmm_operand& factor, Ragged along) {
    return along == (factor.layout == GMM_ROW_MAJOR ? Ragged::kCols : Ragged::kRows);
  };
  Tiling tiling{kBlockM, kBlockN, sm80::Warps<Sm80Gemm>::kRowStep};
  if (is_cut(launch.a, ragged.a) || is_cut(launch.b, ragged.b)) {
    tiling.start_alignment = kVectorBytes / sizeof(Input);
  }
  params.tiles = setup.finish(tiling);

  const auto kernel = sm80::kernel_for<Sm80Gemm>(launch.a.layout == GMM_ROW_MAJOR,
                                                 launch.b.layout == GMM_COLUMN_MAJOR);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
        "reserving shared memory");
  int per_sm;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, kernel, kThreads, kSharedBytes),
        "sizing the grid");
  enqueue(job, kernel, {job.resident_ctas(per_sm), kThreads, kSharedBytes}, params);
}

template <class Input, int kBlockM, int kBlockN, int kBlockK, int kStages>
void Sm80Gemm<Input, kBlockM, kBlockN, kBlockK, kStages>::preload() {
  for (const bool a_along_depth : {false, true}) {
    for (const bool b_along_depth : {false, true}) {
      groupmm::preload(sm80::kernel_for<Sm80Gemm>(a_along_depth, b_along_depth));
    }
  }
}

// The file that includes this one says which rows are its own.
#include "../kernels.def"

}  // namespace groupmm
