// From a thread's registers straight to the output, so that the stages can go on loading.
//
// The output has the inputs' type. Its rows are whole chunks, and no rank limits them.
#pragma once

#include "lines.cuh"
#include "runs.cuh"
#include "small_m/work.cuh"
#include "stage.cuh"

namespace groupmm::serving {

// `kHasRuns` says that the loader has dealt the columns, so that a thread's sums are neighbours.
template <class Config, bool kHasRuns>
class WideEpilogue {
  using Input = typename Config::Input;
  using Grid = Warps<Config>;
  using Sums = typename Grid::Sums;
  // Four lanes have a span of four blocks, and each of them stores a run of it.
  static constexpr int kRun = 8, kSpan = 32, kSpans = Grid::kCols / kSpan;
  static constexpr int kLines = 2 * Grid::kStrips, kRuns = kSpans * kLines;
  // More of them would not fit the registers beside the main loop.
  static constexpr int kEarly = std::min(kRuns, 4);
  static_assert(Config::kWarpsDeep == 1 && Grid::kCols % kSpan == 0);
  static_assert(Config::kWarpsDown == 1 || Grid::kStrips == 1, "a thread's rows are 8 apart");

 public:
  struct Olds {
    Run<Input, kRun> runs[kRuns];
  };

  __device__ WideEpilogue(const Grid& grid, const Output& output, const small_m::Work<Input>& work)
      : grid_(grid), output_(output), work_(work) {
    work.rows.template at_every<8>(grid.row(0, 0), rows_);
  }

  // Starts what the tile at `col` adds to on its way, as far as the cache.
  __device__ __forceinline__ void prefetch(int col) const {
    constexpr int kCacheLine = 128 / sizeof(Input), kAcross = Config::kBlockN / kCacheLine;
    const int row = grid_.thread / kAcross, first = col + grid_.thread % kAcross * kCacheLine;
    if (!output_.accumulate || row >= work_.rows.count || first >= work_.tile.n) return;
    prefetch_to_l2(&at(work_.rows.at(row), first - first_col_));
  }

  // The first of the runs that the tile at `col` adds to. The tile's product hides the wait.
  __device__ __forceinline__ Olds read_early(int col) const {
    Olds olds{};
    if (output_.accumulate) read_old<0, kEarly>(col, olds);
    return olds;
  }

  __device__ __forceinline__ void store(int col, Sums& sums, Olds olds) const {
    float scale = effective_alpha(work_.scale, work_.computed_n);
    if (work_.tile.group < output_.biased_groups) {
      add_bias(col, scale, sums);
      scale = 1;
    }
    const auto store_runs = [&](auto finish) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        Values<kRun> values = gather(sums, i / kSpans, i % kSpans);
#pragma unroll
        for (int j = 0; j < kRun; ++j) values[j] = fmaf(scale, values[j], 0);
        const auto result = rounded<Input>(finish(values, olds.runs[i]));
        if (has(col, i)) run(col, i) = result;
      }
    };
    if (!output_.accumulate) return store_runs([](auto values, auto) { return values; });
    read_old<kEarly, kRuns>(col, olds);
    store_runs([](auto values, auto old) { return plus(values, old); });
  }

 private:
  // `col` counts from the thread's first.
  __device__ Input& at(unsigned row, int col) const { return *line_at(first_ + col, stride_, row); }

  // A thread's runs go across its spans, and then down its lines.
  __device__ bool has(int col, int i) const {
    return rows_[i / kSpans] >= 0 && col + i % kSpans * kSpan < cols_;
  }
  __device__ Run<Input, kRun>& run(int col, int i) const {
    return run_at<kRun>(at(rows_[i / kSpans], col + i % kSpans * kSpan));
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void read_old(int col, Olds& olds) const {
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      olds.runs[i] = {};
      if (has(col, i)) olds.runs[i] = run(col, i);
    }
  }

  // Each lane loads one column's of a span.
  __device__ __forceinline__ void add_bias(int col, float scale, Sums& sums) const {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const float loaded =
          output_.bias_at<Input>(work_.tile, col + grid_.first_col + span * kSpan + grid_.lane);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int quarter = grid_.lane % 4, block = i / 2, side = i % 2;
        const float bias =
            of_lane(kHasRuns ? quarter * kRun + i : block * 8 + quarter * 2 + side, loaded);
#pragma unroll
        for (int line = 0; line < kLines; ++line) {
          float& sum = sums[line / 2][span * 4 + block][line % 2][side];
          sum = fmaf(scale, sum, bias);
        }
      }
    }
  }

  __device__ __forceinline__ Values<kRun> gather(const Sums& sums, int line, int span) const {
    Values<kRun> values;
#pragma unroll
    for (int i = 0; i < kRun; ++i) values[i] = sums[line / 2][span * 4 + i / 2][line % 2][i % 2];
    // Four lanes transpose their four pairs.
#pragma unroll
    for (int bit = 1; bit < 4 && !kHasRuns; bit *= 2) {
      const bool is_upper = grid_.lane & bit;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i / 2 & bit) continue;
        const float lower = values[i], upper = values[i + 2 * bit];
        const float other = __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, bit);
        values[i] = is_upper ? other : lower;
        values[i + 2 * bit] = is_upper ? upper : other;
      }
    }
    return values;
  }

  const Grid grid_;
  const Output& output_;
  const small_m::Work<Input>& work_;
  const int first_col_ = grid_.first_col + grid_.lane % 4 * kRun;
  const int cols_ = work_.tile.n - first_col_;
  Input* const first_ = static_cast<Input*>(output_.d.first.data) + work_.tile.col + first_col_;
  const uint32_t stride_ = output_.d.first.row_stride * sizeof(Input);
  int rows_[kLines];
};

}  // namespace groupmm::serving
