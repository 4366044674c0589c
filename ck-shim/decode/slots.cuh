// The two GEMMs of a layer of a few tokens, which read the ids themselves.
//
// A wave multiplies up to 16 rows by 16 columns, over one split of K. With an activation, a CTA has
// all splits of a few such tiles. Without one it has a few columns of every expert, and adds up
// each token's slots. So every sum lies within a CTA, and has a fixed order.
#pragma once

#include "epilogue.cuh"
#include "experts/sorted_slots.cuh"
#include "quantized_column.cuh"

namespace groupmm::decode::slots {

using experts::SortedSlots;

constexpr int kWaves = 8, kThreads = kWaves * kWarpSize;

// With an activation each wave has 16 of these rows, and otherwise each split has one for each
// slot.
constexpr int kPartialRows = 2 * SortedSlots::kMost;
using Partials = float[kPartialRows][kSide];
static_assert(kWaves * kSide <= kPartialRows);

struct SlotParams {
  Params gemm;
  gmm_slots slots;
  int split_bits;          // two to this power waves share K
  int tile_cols, tiles_n;  // of D
};

__device__ inline const SlotParams& arguments() { return reread_params<SlotParams>(); }

__device__ inline int wave() { return uniform<int>(threadIdx.x / kWarpSize); }

// A wave's part of the output.
struct WaveTile {
  int expert, first_row, rows, first_col, end_col;

  __device__ __forceinline__ WaveTile(const SortedSlots& sorted, int m_tile, int n_tile) {
    const SlotParams& params = arguments();
    first_row = uniform(sorted.first_row(m_tile));
    rows = uniform(sorted.first_row(m_tile + 1)) - first_row;
    expert = uniform(sorted.expert_at(first_row));
    first_col = n_tile * params.tile_cols;
    end_col = min(first_col + params.tile_cols, params.gemm.columns.count);
  }

  // Rows past the tile's repeat its last.
  __device__ int slot_of(const SortedSlots& sorted, int row) const {
    return sorted.slot_at(first_row + min(row, rows - 1));
  }
};

// The first split has the bias.
template <class Config>
__device__ __forceinline__ Sums multiply_split(const SortedSlots& sorted, const WaveTile& tile,
                                               int split) {
  using Input = typename Config::Input;
  const auto& [params, slots, split_bits, tile_cols, tiles_n] = arguments();
  const int rounds = ceil_div(params.k, Config::kRoundK);
  const int first = (rounds * split >> split_bits) * Config::kRoundK;
  const int end = min((rounds * (split + 1) >> split_bits) * Config::kRoundK, params.k);
  const Thread thread;
  const unsigned slot = tile.slot_of(sorted, thread.line());
  const int row = params.has_activation ? slot / slots.top_k : slot;
  const int col = params.columns.of(thread.line(), kSide, tile.first_col, tile.end_col);
  const Input* const a = static_cast<const Input*>(params.a.data) + row * params.a.row_stride;
  const RowScales<Config> row_scales(params, row);
  const Column<Config> column(params, tile.expert, col);

  Sums sums{};
  column.with_codes(params, [&](auto codes) {
    struct Stage {
      typename Column<Config>::Loaded b;
      Slice<Config> a;
    };
    const auto load = [&](int k) {
      Stage stage{column.load(codes, thread, k, end)};
      load_line<Config>(thread, a, k, end, stage.a.fragments);
      stage.a.scale = row_scales.load(k, end);
      return stage;
    };
    pipeline<Config::kStages>(first, end, load, [&](Stage& stage, auto refill) {
      for (Fragment& fragment : stage.a.fragments) fragment = for_matrix_cores<Input>(fragment);
      multiply(stage.a.fragments, row_scales.spread(thread, stage.a.scale),
               column.slice(codes, stage.b), sums);
      refill();
    });
  });
  return split == 0 ? sums + bias_of<Input>(arguments().gemm, tile.expert, col) : sums;
}

// The wave of a tile's first split calls it, and `partials` begins at its rows.
template <class Input>
__device__ __forceinline__ void activate(const SortedSlots& sorted, const WaveTile& tile,
                                         const float (*partials)[kSide]) {
  const SlotParams& params = arguments();
  const Thread thread;
  const int own = thread.quarter() * kVectorCols, col = tile.first_col + own;
  if (thread.line() >= tile.rows || col >= tile.end_col) return;
  const auto sums_at = [&](int offset) {
    Floats total{};
#pragma unroll 1
    for (int split = 0; split < 1 << params.split_bits; ++split) {
      const Floats part = vector_at(&partials[split * kSide + thread.line()][own + offset]);
#pragma unroll
      for (int i = 0; i < kVectorCols; ++i) total[i] += part[i];
    }
    return total;
  };
  store_vector<Input, true>(params.gemm, tile.slot_of(sorted, thread.line()), col,
                            tile.end_col - col, kSide, sums_at);
}

// The whole CTA calls it. Each token adds its slots in order.
template <class Input>
__device__ __forceinline__ void add_slots(const SortedSlots& sorted, int n_tile,
                                          const Partials& partials) {
  const auto& [params, slots, split_bits, tile_cols, tiles_n] = arguments();
  const Thread thread;
  const int col = n_tile * tile_cols + thread.line(), count = experts::slots_of(slots);
  if (thread.line() >= tile_cols || col >= params.columns.count) return;
  // f16 lacks the range for a row that has yet to be weighted.
  const bool rounds = kIsFp8<Input> ? !params.tokens_are_f16 : std::is_same_v<Input, bf16>;
#pragma unroll 1
  for (int token = thread.index / kSide; token < slots.tokens; token += kThreads / kSide) {
    float sum = 0;
#pragma unroll 1
    for (int slot = token * slots.top_k; slot < (token + 1) * slots.top_k; ++slot) {
      if (!sorted.is_local(slot)) continue;
      float term = 0;
#pragma unroll 1
      for (int split = 0; split < 1 << split_bits; ++split) {
        term += partials[split * count + slot][thread.line()];
      }
      sum = fmaf(sorted.weight(slot), rounds ? upcast(downcast<bf16>(term)) : term, sum);
    }
    params.scales.visit<Input>(params.output, Tile{},
                               [&]<class T>(Matrix<T> d) { d(token, col) = downcast<T>(sum); });
  }
}

template <class Config>
__global__ void __launch_bounds__(kThreads, kCtasPerCu* kWaves / 4) gemm_kernel(SlotParams) {
  using Input = typename Config::Input;
  if constexpr (kIsListed<Input>) {
    __shared__ SortedSlots sorted;
    alignas(sizeof(Sums)) __shared__ Partials partials;
    const gmm_slots& slots = arguments().slots;
    const int count = experts::slots_of(slots), split_bits = arguments().split_bits;
    const bool adds = !arguments().gemm.has_activation;
    sorted.read(slots, adds, [&](unsigned slot) { return slot / slots.top_k; });
    sorted.sort(count, [](unsigned row) { return row % kSide == 0; });

    // In each turn the CTA has so many tiles. They go down one column if it adds, and else across.
    const unsigned m_tiles = uniform(sorted.m_tiles()), tiles_n = arguments().tiles_n;
    const unsigned together = adds ? m_tiles : kWaves >> split_bits, tiles = m_tiles * tiles_n;
    const auto tile_of = [&](unsigned turn, unsigned own) {
      const unsigned index = turn * together + own;
      return WaveTile(sorted, adds ? own : index / tiles_n, adds ? turn : index % tiles_n);
    };
#pragma unroll 1
    for (unsigned turn = blockIdx.x; adds ? turn < tiles_n : turn * together < tiles;
         turn += gridDim.x) {
      const int parts = min(together, tiles - turn * together) << split_bits;
#pragma unroll 1
      for (int part = wave(); part < parts; part += kWaves) {
        const int split = part & ((1 << split_bits) - 1);
        const WaveTile tile = tile_of(turn, part >> split_bits);
        const Sums sums = multiply_split<Config>(sorted, tile, split);
        const Thread thread;
#pragma unroll
        for (int i = 0; i < kSums; ++i) {
          const int row = thread.first_sum_row() + i;
          const int place = adds ? split * count + tile.slot_of(sorted, row) : part * kSide + row;
          if (row < tile.rows) partials[place][thread.line()] = sums[i];
        }
      }
      barrier();
      if (adds) {
        add_slots<Input>(sorted, turn, partials);
      } else if (wave() < parts && (wave() & ((1 << split_bits) - 1)) == 0) {
        activate<Input>(sorted, tile_of(turn, wave() >> split_bits), partials + wave() * kSide);
      }
      barrier();
    }
  }
}

template <class Config>
void launch(const Job& job) {
  const gmm_gemm& gemm = job.gemm();
  const gmm_slots& slots = gemm.slots->slots;
  experts::expect_slots(slots);
  expect_dtype(gemm.epilogue.token_dtype, kDtypeSet<bf16, f16>, "the tokens of a slot GEMM");
  Setup setup(job);
  SlotParams params{params_for<Config>(job, setup), slots};
  setup.finish_without_tiles();
  const bool adds = !params.gemm.has_activation;
  const int count = experts::slots_of(slots), cols = std::max(1, params.gemm.columns.count);

  const int most_splits = std::min({kWaves, ceil_div(gemm.shape.k, Config::kRoundK),
                                    adds ? kPartialRows / std::max(1, count) : kWaves});
  params.split_bits = std::bit_width<unsigned>(std::max(1, most_splits)) - 1;
  // A CU loads at little over its share of the memory's speed, so each gets some of the columns.
  const int sms = job.launch.sms, turns = ceil_div(cols, kSide * sms);
  params.tile_cols = adds ? ceil_div(cols, turns * sms) : params.gemm.columns.made_from(kSide);
  params.tiles_n = ceil_div(cols, params.tile_cols);

  const int64_t most_tiles = int64_t(std::max(1, count)) * params.tiles_n;
  const int64_t most_turns =
      adds ? params.tiles_n : ceil_div<int64_t>(most_tiles, kWaves >> params.split_bits);
  const unsigned ctas = std::min<int64_t>(most_turns, job.resident_ctas(kCtasPerCu));
  enqueue(job, gemm_kernel<Config>, {ctas, kThreads}, params);
}

template <class Input, bool kIsQuantized>
Kernel instance(unsigned architecture, unsigned macs_per_cycle) {
  using Own = Config<Input, kIsQuantized, kSide, /*stages=*/2>;
  Kernel kernel = describe<Own>(architecture, kIsQuantized ? "quantized_slots" : "slots",
                                GMM_SLOT_GEMM, kSide, macs_per_cycle);
  // Its splits follow from the count of slots, so `batch_invariant` must rule it out too.
  kernel.schedule = GMM_STREAM_K;
  kernel.launch = launch<Own>;
  kernel.preload = [] { preload(gemm_kernel<Own>); };
  return kernel;
}

}  // namespace groupmm::decode::slots
