// The main loop. Its loads run ahead of its MMAs, from one tile of a sweep into the next.
#pragma once

#include "cluster.cuh"
#include "loaders.cuh"
#include "multipliers.cuh"
#include "small_m/work.cuh"
#include "stage.cuh"

namespace groupmm::serving {

// The whole block calls each method.
template <class Config, bool kAlongDepth>
class Pipeline {
  using Input = typename Config::Input;
  using Grid = Warps<Config>;
  using Sums = typename Grid::Sums;
  using Work = small_m::Work<Input>;
  using RowSlab = typename Stage<Config, kAlongDepth>::Rows;
  using WeightSlab = typename Stage<Config, kAlongDepth>::Weights;
  static constexpr int kStageBytes = Stage<Config, kAlongDepth>::kBytes;
  static constexpr int kDepthStride = Config::kSplits * Config::kBlockK;

 public:
  static constexpr bool kDealsColumns = Config::kIsWide && kAlongDepth;

  // A cluster's blocks take the steps of depth in turn.
  __device__ __forceinline__ Pipeline(const Grid& grid, char* stages, const gmm_matrix& a,
                                      const Work& work)
      : rows_(work.rows),
        stages_(cute::cast_smem_ptr_to_uint(stages)),
        depth_(work.tile.k),
        first_depth_(Cluster<Config::kSplits>::rank() * Config::kBlockK),
        cols_(first_depth_ < depth_ ? work.computed_n : 0),
        has_whole_chunks_(has_whole_chunks(work)),
        kept_from_(first_col_with_kept_rows(depth_)),
        weight_loader_(grid.thread, kAlongDepth ? work.weights.transposed() : work.weights,
                       work.reads_weights_alone),
        row_loader_(grid.thread, a, work.rows),
        multiplier_(grid, stages_, work.rows.count) {}

  // Starts the first loads.
  __device__ __forceinline__ void start() {
#pragma unroll 1
    for (int i = 1; i < Config::kStages; ++i) load();
  }

  // Tiles come in order, and `col` is where this one begins.
  __device__ __forceinline__ void multiply(int col, Sums& sums) {
#pragma unroll
    for (int i = 0; i < sizeof sums / sizeof(float); ++i) (&sums[0][0][0][0])[i] = 0;
    if (col >= cols_) return;
#pragma unroll 1
    for (int depth = first_depth_; depth < depth_; depth += kDepthStride) {
      cutlass::arch::cp_async_wait<Config::kStages - 2>();
      // The stage after the free one is the oldest.
      multiplier_.step(after(free_), [&] { load(); }, sums);
    }
  }

 private:
  using Weights = WeightLoader<WeightSlab, Config::kThreads, kDealsColumns>;

  __device__ static int after(int stage) {
    return stage == Config::kStagesBytes - kStageBytes ? 0 : stage + kStageBytes;
  }

  // A slab's lines are the weights' columns or their rows, whichever are contiguous.
  struct Place {
    int line, element;
  };
  __device__ static Place place(int col, int depth) {
    return kAlongDepth ? Place{col, depth} : Place{depth, col};
  }

  __device__ static bool has_whole_chunks(const Work& work) {
    const unsigned address = uintptr_t(work.weights.data) / sizeof(Input);
    const int width = kAlongDepth ? 0 : work.computed_n;
    return (address | work.tile.k | width) % RowSlab::kChunk == 0;
  }

  // If the stages hold a whole number of tiles, each will need the same rows on every lap.
  __device__ static int first_col_with_kept_rows(int depth) {
    int col = INT32_MAX;
#pragma unroll
    for (int steps = 1; steps <= Config::kStages; ++steps) {
      const bool fits =
          Config::kStages % steps == 0 && ceil_div<unsigned>(depth, Config::kBlockK) == steps;
      if (fits) col = Config::kStages / steps * Config::kBlockN;
    }
    return col;
  }

  __device__ __forceinline__ void load_step(uint32_t stage) const {
    const uint32_t weights = stage + RowSlab::kBytes;
    const int depth_left = depth_ - next_depth_;
    const Place from = place(next_col_, next_depth_), left = place(cols_ - next_col_, depth_left);
    if (has_whole_chunks_) {
      weight_loader_.load(weights, from.line, from.element, left.line, left.element);
      if (!Config::kIsWide || next_col_ < kept_from_)
        row_loader_.load(stage, next_depth_, depth_left);
    } else {
      weight_loader_.load_odd(weights, from.line, from.element, left.line, left.element);
      row_loader_.load_odd(stage, next_depth_, depth_left, rows_);
    }
  }

  __device__ __forceinline__ void load() {
    if (next_col_ < cols_) {
      load_step(stages_ + free_);
      next_depth_ += kDepthStride;
      if (next_depth_ >= depth_) {
        next_depth_ = first_depth_;
        next_col_ = Config::kIsWide ? next_col_ + Config::kBlockN : cols_;
      }
    }
    cutlass::arch::cp_async_fence();
    free_ = after(free_);
  }

  const small_m::Rows rows_;
  const uint32_t stages_;
  const int depth_, first_depth_, cols_;
  const bool has_whole_chunks_;
  const int kept_from_;
  const Weights weight_loader_;
  const RowLoader<RowSlab, Config::kThreads> row_loader_;
  const Multiplier<Config, kAlongDepth> multiplier_;
  int next_col_ = 0, next_depth_ = first_depth_, free_ = 0;
};

}  // namespace groupmm::serving
