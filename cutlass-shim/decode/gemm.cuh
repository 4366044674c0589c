// The pipelined decode kernels, sliced-K and N-loop, for small-M groups and segments on sm80 and
// later.
//
// They are not persistent: a CTA has one tile, or one N-loop of tiles, and the hardware balances
// the CTAs. A CTA takes more only if the grid had to be capped.
#pragma once

#include "config.cuh"
#include "cta_map.cuh"
#include "mainloop.cuh"
#include "n_loop_epilogue.cuh"
#include "sliced_k_epilogue.cuh"

namespace groupmm::decode {

using small_m::Work;

// With sliced-K, a CTA's `kWarpsK` warps share each k-block, and a cluster's `kSplits` CTAs may
// split K too. With an N-loop, a CTA takes neighbouring tiles without draining its pipeline between
// them.
enum Method { kSlicedK, kNLoop };

// `kSizes` are in the order of the columns in kernels.cuh.
template <class Input_, Method kMethod, int... kSizes>
struct Config {
  using Input = Input_;
  static constexpr int kRow[] = {kSizes...};
  static constexpr int kBlockM = kRow[0], kBlockN = kRow[1], kBlockK = kRow[2], kStages = kRow[3];
  static constexpr int kWarpsM = kRow[4], kWarpsN = kRow[5], kWarpsK = kRow[6];
  static constexpr int kCtasPerSm = kRow[7], kSplits = kRow[8];
  static constexpr bool kIsNLoop = kMethod == kNLoop, kUsesWarpgroups = kWarpsM % 4 == 0;
  static constexpr bool kNeedsHopper = kUsesWarpgroups || kSplits > 1;
  static constexpr int kThreads = kWarpSize * kWarpsM * kWarpsN * kWarpsK;
  static constexpr int kStagesBytes = kStages * (kBlockM + kBlockN) * kBlockK * sizeof(Input);
  static_assert(!kIsNLoop || kSplits == 1);
};

struct Params {
  CtaMap cta_map;
  small_m::Params tiles;
};

template <class Config, bool kKMajor>
__device__ __forceinline__ void compute(const small_m::FusedOutput& fused,
                                        const Work<typename Config::Input>& work,
                                        bool follows_shrink) {
  extern __shared__ __align__(1024) char stages[];
  const WarpLayout<Config> warps;
  typename WarpLayout<Config>::Accumulators acc;
  Mainloop<Config, kKMajor> mainloop(warps, stages, fused.a, work);
  if (follows_shrink) pdl_wait();
  mainloop.start();
  if constexpr (Config::kIsNLoop) {
    const NLoopEpilogue<Config, decltype(mainloop)::kPermutesN> epilogue(warps, fused.output, work);
    epilogue.prefetch(0);
#pragma unroll 1
    for (int col = 0; col < work.tile.n; col += Config::kBlockN) {
      const auto old_d = epilogue.read_early(col);
      epilogue.prefetch(col + Config::kBlockN);
      mainloop.multiply(col, acc);
      epilogue.store(col, acc, old_d);
    }
  } else {
    const SlicedKEpilogue<Config> epilogue(warps, fused.output, work, stages);
    mainloop.multiply(0, acc);
    epilogue.store(acc);
  }
}

template <class Config, bool kKMajor>
__global__ void __launch_bounds__(Config::kThreads, min_ctas_per_sm(Config::kCtasPerSm))
    gemm_kernel(GROUPMM_GRID_CONSTANT Params params) {
  using Input = typename Config::Input;
  // Double-buffered, since the next M-tile is sought while other warps have yet to read this one.
  __shared__ small_m::MTile scheduled[2];
  __shared__ small_m::Adapter<Input> adapters[2];
  const small_m::Params& tiles = params.tiles;
  const CtaMap& cta_map = params.cta_map;
  if (!tiles.follows_shrink) pdl_wait();
  pdl_launch_dependents();  // Only after the wait, which `follows_shrink` relies on.
  unsigned m_tile = blockIdx.y, across = blockIdx.x / Config::kSplits, turn = 0;
  bool has_scanned = false;
  do {
    small_m::MTile& found = scheduled[turn % 2];
    const small_m::NTile n_tile(tiles, across);
    const auto adapter_of = [&](int group) {
      return small_m::adapter_of<Input>(tiles, group, n_tile);
    };
    const auto publish = [&](small_m::MTile own) {
      found = own;
      if (tiles.has_tables && own.group >= 0) adapters[turn % 2] = adapter_of(own.group);
    };
    // With bad offsets a whole warp votes, so one barrier's count tells three cases apart: 0 is no
    // tile, 1 is a tile, and more means that the offsets must be scanned.
    int votes = kWarpSize;
    if (cta_map.ends) {
      const auto [mine, has_bad_ends] =
          cta_map.find<Config::kBlockM, Config::kThreads>(tiles.groups, threadIdx.x, m_tile);
      if (mine.group >= 0 && !has_bad_ends) publish(mine);
      votes = sm80::uniform(__syncthreads_count(mine.group >= 0 || has_bad_ends));
    }
    if (votes > 1) {
      if (cta_map.ends) *tiles.groups.saw_bad_offsets = 1;
      small_m::scan_for<Config>(tiles.groups, m_tile, !has_scanned, publish);
      has_scanned = true;
      __syncthreads();
      if (found.group < 0) {
        if constexpr (Config::kSplits == 1) break;
        votes = 0;
      }
    }
    bool is_idle = true;
    if (votes > 0) {
      const auto adapter = tiles.has_tables ? adapters[turn % 2] : adapter_of(found.group);
      const auto work = small_m::look_up<Config>(tiles, found, n_tile, adapter);
      is_idle = work.tile.n <= 0;
      if (!is_idle) {
        compute<Config, kKMajor>(tiles.outputs[n_tile.output], work, tiles.follows_shrink);
      }
    }
    if constexpr (Config::kSplits > 1) {
      if (is_idle) SlicedKEpilogue<Config>::sync_idle();
    }
    across += gridDim.x / Config::kSplits;
    if (across >= tiles.tiles_n) {
      across = blockIdx.x / Config::kSplits;
      m_tile += gridDim.y;
    }
    ++turn;
  } while (m_tile < tiles.m_tiles);
  // Later kernels wait only for this one, so it must not end before the shrink has.
  if (blockIdx.x == 0 && blockIdx.y == 0) pdl_wait();
}

// Enough tiles to amortise a CTA's start, as long as the CTAs still fill the GPU.
template <class Config>
int tiles_per_n_loop(const Job& job) {
  int64_t tiles = 0;
  int k_blocks = 1;
  for (const gmm_gemm* fused = &job.gemm(); fused; fused = fused->next_output) {
    tiles += int64_t(small_m::most_m_tiles(job)) * ceil_div(fused->shape.n, Config::kBlockN);
    k_blocks = std::max(k_blocks, ceil_div(fused->shape.k, Config::kBlockK));
  }
  const int most = Config::kIsNLoop
                       ? std::min(ceil_div(GMM_N_LOOP_K_BLOCKS, k_blocks), GMM_N_LOOP_MOST_TILES)
                       : 1;
  return std::clamp<int64_t>(tiles / job.resident_ctas(Config::kCtasPerSm), 1, most);
}

template <class Config>
void launch(const Job& job) {
  // All outputs' weights have one layout, except empty ones, which count as row-major.
  auto kernel = gemm_kernel<Config, false>;
  for (const gmm_gemm* fused = &job.gemm(); fused; fused = fused->next_output) {
    if (fused->b.layout == GMM_COLUMN_MAJOR) kernel = gemm_kernel<Config, true>;
  }
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             Config::kStagesBytes),
        "reserving shared memory");
  const int tile_cols = Config::kBlockN * tiles_per_n_loop<Config>(job);
  small_m::for_each_launch(job, tile_cols, [&](small_m::Params tiles) {
    const CtaMap cta_map = CtaMap::plan(job, tiles.groups);
    if (cta_map.ends) tiles.m_tiles = std::max(1u, small_m::most_m_tiles(job));
    tiles.goes_down_first = tiles.tiles() * Config::kSplits > job.resident_ctas(Config::kCtasPerSm);
    const bool scans = tiles.groups.ragged_rows && !cta_map.ends;
    enqueue(job, kernel, grid_for<Config>(job, tiles.m_tiles, tiles.tiles_n, scans),
            Params{cta_map, tiles});
  });
}

template <class Config>
void preload() {
  groupmm::preload(gemm_kernel<Config, true>);
  groupmm::preload(gemm_kernel<Config, false>);
  small_m::preload_grouping();
}

// One kernel, for both layouts of B.
template <class Config>
Kernel instance(unsigned macs_per_cycle) {
  Kernel kernel = describe<Config>(Config::kIsNLoop ? "n_loop" : "sliced_k", macs_per_cycle);
  kernel.features |= GMM_TAKES_SEGMENTS | GMM_TAKES_BIAS | GMM_TAKES_ACCUMULATE;
  if (Config::kIsNLoop) {
    kernel.d = kVectorRows;
    kernel.schedule = GMM_N_LOOP;
  } else {
    kernel.outputs |= kDtypeSet<f32>;
  }
  kernel.shared_bytes = Config::kStagesBytes + 2048;  // The search for M-tiles keeps its state too.
  kernel.launch = launch<Config>;
  kernel.preload = preload<Config>;
  return kernel;
}

}  // namespace groupmm::decode
