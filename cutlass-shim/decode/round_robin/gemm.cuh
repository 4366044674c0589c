// The host code of the kernel for a quantised B, and its instances.
#pragma once

#include "../stream_k/gemm.cuh"
#include "kernel.cuh"

namespace groupmm::decode::round_robin {

template <class Config>
void launch(const Job& job) {
  Setup setup(job);
  Arguments arguments{params_for<Config>(job, setup, Config::kBlockM)};
  arguments.scheduler = {setup.finish_without_tiles(), job.gemm().a.row_index};
  Params& params = arguments.params;
  const int shared_bytes = most_shared_bytes(job);
  const int table_bytes = OffsetScheduler::storage_bytes(arguments.scheduler);
  const int room = shared_bytes - sizeof(Control<Config>) - table_bytes;
  const int warp_bytes = kStages * Stage<Config>::bytes(params);
  const auto a_bytes = [&](int rows) { return Config::Mma::kStagesOfA * rows * kRowBytes; };
  // Where shared memory is short, a tile first gives up half of its rows, and then some columns.
  int rows = Config::kBlockM;
  while (rows > Config::kBlockM / 2 && a_bytes(rows) + Config::kMostWarps * warp_bytes > room)
    rows -= 16;
  int warps = std::min(Config::kMostWarps, (room - a_bytes(rows)) / warp_bytes);
  warps -= warps % Config::Mma::kWarpsTogether;
  if (warps < 1) throw std::invalid_argument("shared memory has no room for a tile's stages");
  params.warps = warps;
  params.tile_rows = rows;
  params.tiles_across = round_up<int>(params.tiles_across, warps);
  arguments.stages_offset = a_bytes(rows);
  arguments.control_offset = arguments.stages_offset + warps * warp_bytes;
  arguments.scheduler_offset = arguments.control_offset + sizeof(Control<Config>);
  reserve_shared(gemm_kernel<Config>, shared_bytes);
  const Grid grid{unsigned(params.ctas), unsigned((kProducerWarps + warps) * kWarpSize),
                  size_t(arguments.scheduler_offset + table_bytes)};
  enqueue(job, gemm_kernel<Config>, grid, arguments);
}

// `macs_per_cycle` counts a tile's dequantising as further rows: see src/select/cost.rs.
template <class Input, class Mma>
void add_instances(unsigned macs_per_cycle, std::vector<Kernel>& all) {
  using Own = Config<Input, Mma>;
  const gmm_shape tile{Own::kBlockM, Own::kMostWarps * kMmaCols, kStepK};
  for (Kernel kernel : describe_quantized<Own>(tile, macs_per_cycle, Mma::kArchitecture)) {
    kernel.schedule = GMM_ROUND_ROBIN;
    kernel.launch = launch<Own>;
    kernel.preload = [] { groupmm::preload(gemm_kernel<Own>); };
    all.push_back(kernel);
  }
}

template <class Mma, unsigned kMacsPerCycle>
std::vector<Kernel> kernels(unsigned /*architecture*/) {
  std::vector<Kernel> all;
  add_instances<bf16, Mma>(kMacsPerCycle, all);
  add_instances<f16, Mma>(kMacsPerCycle, all);
  return all;
}

}  // namespace groupmm::decode::round_robin
