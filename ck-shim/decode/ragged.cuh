// The kernel for ragged rows, which it can gather and activate.
//
// Each wave has 32 columns of the tile and all of K, so a row's bits do not depend on the other
// rows. The waves share A through LDS. Each CTA reads the offsets itself, so no launch comes first.
#pragma once

#include "epilogue.cuh"
#include "m_tile_table.cuh"
#include "quantized_column.cuh"
#include "small_m/work.cuh"

namespace groupmm::decode::ragged {

constexpr int kWaves = 4, kThreads = kWaves * kWarpSize;
constexpr int kMfmasN = 2, kBlockN = kWaves * kMfmasN * kSide;
// A tile skips those of its sub-tiles that have no rows, and its epilogue takes one at a time.
constexpr int kSubTileM = 32, kSubTileMfmas = kSubTileM / kSide;

struct RaggedParams {
  Params gemm;
  GroupSource groups;  // from `as_m_tiles`
  const int32_t* row_index;
  unsigned tiles_n;
  TileOrder order;
};

__device__ inline const RaggedParams& arguments() { return reread_params<RaggedParams>(); }

template <class Config>
union Shared {
  static constexpr int kPlaces = kQuarters * Config::kFragments;

  Fragment a[kPlaces][Config::kBlockM];
  float sums[kSubTileM][kBlockN + 4];

  // The swizzle spreads a row's fragments over the banks, and keeps a load free of conflicts.
  __device__ Fragment& fragment(int place, int first_row, int row) {
    return (a[place] + first_row)[row ^ place % 4];
  }
};

template <class Config>
using Accumulators = Sums[Config::kBlockM / kSide][kMfmasN];

// A tile's `col` and `n` are those of D. Columns past its own repeat its last, and so do rows.
__device__ __forceinline__ int place_in_tile(Thread thread, int mfma) {
  return (thread.index / kWarpSize * kMfmasN + mfma) * kSide + thread.line();
}

__device__ __forceinline__ int col_of_b(Thread thread, const Tile& tile, int mfma) {
  return arguments().gemm.columns.of(place_in_tile(thread, mfma), kBlockN, tile.col,
                                     tile.col + tile.n);
}

__device__ __forceinline__ int row_of_a(const RaggedParams& params, const Tile& tile, int row) {
  const int sorted = tile.row + min(row, tile.m - 1);
  return params.row_index ? params.row_index[sorted] : sorted;
}

template <class Config>
__device__ __forceinline__ void mainloop(const Tile& tile, Shared<Config>& shared,
                                         Accumulators<Config>& sums) {
  using Input = typename Config::Input;
  // A thread copies one fragment of every so many rows.
  constexpr int kRowStep = kThreads / Shared<Config>::kPlaces;
  constexpr int kCopies = Config::kBlockM / kRowStep, kMfmasM = Config::kBlockM / kSide;
  const Thread thread;
  const int own_place = thread.index % shared.kPlaces, own_row = thread.index / shared.kPlaces;
  const RaggedParams& params = arguments();
  const auto* const a = static_cast<const Input*>(params.gemm.a.data);
  const unsigned row_bytes = params.gemm.a.row_stride * sizeof(Input);
  unsigned rows[kCopies];
#pragma unroll
  for (int i = 0; i < kCopies; ++i) rows[i] = row_of_a(params, tile, i * kRowStep + own_row);
  RowScales<Config> row_scales[kMfmasM];
#pragma unroll
  for (int m = 0; m < kMfmasM; ++m) {
    row_scales[m] = {params.gemm, row_of_a(params, tile, m * kSide + thread.line())};
  }
  Column<Config> columns[kMfmasN];
#pragma unroll
  for (int n = 0; n < kMfmasN; ++n)
    columns[n] = {params.gemm, tile.group, col_of_b(thread, tile, n)};

  Column<Config>::with_codes(params.gemm, [&](auto codes) {
    struct Stage {
      typename Column<Config>::Loaded b[kMfmasN];
      Fragment a[kCopies];
      float scales[kMfmasM];
    };
    const auto load = [&](int k) {
      Stage stage;
#pragma unroll
      for (int n = 0; n < kMfmasN; ++n) stage.b[n] = columns[n].load(codes, thread, k, tile.k);
      const unsigned own = k + own_place * Config::kFragmentK;
      const Global<char> first = or_zeros<char>(a + own, own < tile.k);
      const uint64_t stride = own < tile.k ? row_bytes : 0;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) stage.a[i] = *(Global<Fragment>)(first + rows[i] * stride);
#pragma unroll
      for (int m = 0; m < kMfmasM; ++m) stage.scales[m] = row_scales[m].load(k, tile.k);
      return stage;
    };
    pipeline<Config::kStages>(0, tile.k, load, [&](const Stage& stage, auto refill) {
      Slice<Config> cols[kMfmasN];
      Sums scales[kMfmasM];
#pragma unroll
      for (int n = 0; n < kMfmasN; ++n) cols[n] = columns[n].slice(codes, stage.b[n]);
#pragma unroll
      for (int m = 0; m < kMfmasM; ++m)
        scales[m] = RowScales<Config>::spread(thread, stage.scales[m]);
      barrier();
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        shared.fragment(own_place, i * kRowStep, own_row) = for_matrix_cores<Input>(stage.a[i]);
      }
      // Weights that need no conversion still lie in their stage.
      if constexpr (Config::kIsQuantized) {
        for (Slice<Config>& col : cols) col.settle();
        refill();
      }
      barrier();
#pragma unroll
      for (int m = 0; m < kMfmasM; ++m) {
        if (m > 0 && m % kSubTileMfmas == 0 && m * kSide >= tested_anew(tile.m)) break;
        Fragment row[Config::kFragments];
#pragma unroll
        for (int i = 0; i < Config::kFragments; ++i) {
          row[i] = shared.fragment(Config::place_of(thread, i), m * kSide, thread.line());
        }
#pragma unroll
        for (int n = 0; n < kMfmasN; ++n) multiply(row, scales[m], cols[n], sums[m][n]);
      }
      if constexpr (!Config::kIsQuantized) refill();
    });
  });
}

template <class Config>
__device__ __forceinline__ void store(const Tile& tile, Shared<Config>& shared,
                                      Accumulators<Config>& sums) {
  using Input = typename Config::Input;
  const Thread thread;
  const float alpha = arguments().gemm.output.scale(tile);
  float biases[kMfmasN];
#pragma unroll
  for (int n = 0; n < kMfmasN; ++n) {
    biases[n] = bias_of<Input>(arguments().gemm, tile.group, col_of_b(thread, tile, n));
  }
#pragma unroll 1
  for (int first = 0; first < tile.m; first += kSubTileM) {
    barrier();
#pragma unroll
    for (int i = 0; i < kSubTileMfmas * kMfmasN * kSums; ++i) {
      const int m = i / kSums / kMfmasN, n = i / kSums % kMfmasN, row = i % kSums;
      shared.sums[m * kSide + thread.first_sum_row() + row][place_in_tile(thread, n)] =
          fmaf(alpha, sums[m][n][row], biases[n]);
    }
    // The accumulators move up, so that an activation's code need exist only once.
#pragma unroll
    for (int i = kSubTileMfmas * kMfmasN; i < Config::kBlockM / kSide * kMfmasN; ++i) {
      sums[i / kMfmasN - kSubTileMfmas][i % kMfmasN] = sums[i / kMfmasN][i % kMfmasN];
    }
    barrier();
    const unsigned across = arguments().gemm.columns.made_from(kBlockN / kVectorCols);
    const int col = thread.index % across * kVectorCols, rows = min(kSubTileM, tile.m - first);
#pragma unroll 1
    for (int row = thread.index / across; row < rows && col < tile.n; row += kThreads / across) {
      store_vector<Input, !kIsFp8<Input>>(
          arguments().gemm, tile.row + first + row, tile.col + col, tile.n - col, kBlockN,
          [&](int offset) { return vector_at(&shared.sums[row][col + offset]); });
    }
  }
}

template <class Config>
__device__ __forceinline__ Tile tile_at(const MTileTable<Config::kBlockM>& table, unsigned index) {
  const RaggedParams& params = arguments();
  const MTile m_tile = table.at(params.groups, index / params.tiles_n);
  const Columns& columns = params.gemm.columns;
  const int cols = columns.made_from(kBlockN), col = index % params.tiles_n * cols;
  return {.group = m_tile.group,
          .k = m_tile.group < params.groups.groups ? params.gemm.k : 0,
          .row = m_tile.first_row,
          .m = m_tile.rows,
          .col = col,
          .n = min(cols, columns.count - col)};
}

template <class Config>
__global__ void __launch_bounds__(kThreads, kCtasPerCu) gemm_kernel(RaggedParams) {
  if constexpr (kIsListed<typename Config::Input>) {
    __shared__ Shared<Config> shared;
    __shared__ MTileTable<Config::kBlockM> table;
    table.fill(arguments().groups);
    const unsigned tiles = table.count(arguments().groups) * arguments().tiles_n;
    arguments().order.for_each(tiles, [&](unsigned index) {
      const Tile tile = tile_at<Config>(table, index);
      Accumulators<Config> sums{};
      if (tile.k > 0) mainloop<Config>(tile, shared, sums);
      store<Config>(tile, shared, sums);
    });
  }
}

template <class Config>
void launch(const Job& job) {
  Setup setup(job);
  RaggedParams params{params_for<Config>(job, setup)};
  const Columns& columns = params.gemm.columns;
  params.groups = small_m::as_m_tiles(setup.finish_without_tiles());
  params.order = TileOrder::of(job);
  params.row_index = job.gemm().a.row_index;
  params.tiles_n = ceil_div(columns.count, columns.made_from(kBlockN));
  // Even with no tile, one CTA reads the offsets and flags bad ones.
  const int64_t most_tiles = int64_t(small_m::most_m_tiles(job)) * params.tiles_n;
  const unsigned ctas = std::clamp<int64_t>(most_tiles, 1, job.resident_ctas(kCtasPerCu));
  enqueue(job, gemm_kernel<Config>, {ctas, kThreads}, params);
}

// `macs_per_cycle` counts a tile's weights as further rows: see src/select/cost.rs.
template <class Config>
Kernel instance(unsigned architecture, gmm_operation operation, unsigned macs_per_cycle) {
  const bool activates = operation == GMM_ACTIVATED_GEMM;
  const std::string method = !Config::kIsQuantized ? (activates ? "activated" : "short")
                             : activates           ? "quantized_activated"
                                                   : "quantized";
  Kernel kernel = describe<Config>(architecture, method, operation, kBlockN, macs_per_cycle);
  kernel.schedule = GMM_ROUND_ROBIN;
  kernel.features |= GMM_TAKES_GATHER | (activates ? 0 : GMM_TAKES_ALPHA);
  if (activates) kernel.outputs = kDtypeSet<typename Config::Input>;
  kernel.shared_bytes = sizeof(Shared<Config>) + sizeof(MTileTable<Config::kBlockM>);
  kernel.launch = launch<Config>;
  kernel.preload = [] { preload(gemm_kernel<Config>); };
  return kernel;
}

}  // namespace groupmm::decode::ragged
