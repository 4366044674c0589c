// From the sums of a split depth to the output. They meet in shared memory, in a fixed order.
#pragma once

#include "cluster.cuh"
#include "runs.cuh"
#include "small_m/work.cuh"
#include "stage.cuh"

namespace groupmm::serving {

template <class Config>
class DeepEpilogue {
  using Input = typename Config::Input;
  using Grid = Warps<Config>;
  using Blocks = Cluster<Config::kSplits>;
  // A thread keeps its columns, and goes down the rows, which the cluster's blocks take in turn.
  static constexpr int kRun = 4, kAcross = Config::kBlockN / kRun,
                       kDown = Config::kThreads / kAcross;
  static constexpr int kRowStep = kDown * Config::kSplits,
                       kTurns = ceil_div(Config::kBlockM, kRowStep);
  // So many rows wait for their sums together.
  static constexpr int kBatch = std::min(kTurns, ceil_div(12, std::max(2, Config::kSplits)));
  // The padding spreads a warp's eight rows over the banks.
  using Parts = float[Config::kWarpsDeep][Config::kBlockM][Config::kBlockN + 8];
  static_assert(sizeof(Parts) <= Config::kStagesBytes);

 public:
  // Its work hides behind the tile's first loads.
  __device__ DeepEpilogue(const Grid& grid, const Output& output, const small_m::Work<Input>& work,
                          char* stages)
      : grid_(grid), output_(output), work_(work), parts_(*reinterpret_cast<Parts*>(stages)) {
    const gmm_matrix& d = output.d.first;
    first_ = static_cast<Input*>(d.data) + work.tile.col + col_;
    const unsigned places = uintptr_t(first_) / sizeof(Input) | d.row_stride;
    is_plain_ = !output.is_f32 && !output.accumulate && output.biased_groups == 0 &&
                d.col_stride == 1 && places % kRun == 0 && col_ + kRun <= work.computed_n;
  }

  // The whole cluster calls it.
  __device__ __forceinline__ void store(const typename Grid::Sums& sums) const {
    __syncthreads();  // all have left the stages
    share(sums);
    if constexpr (Config::kWarpsDeep > 1) {
      __syncthreads();
      add_warps();
    }
    // In a block that is alone, the thread that added the warps' sums also stores them.
    if constexpr (Config::kWarpsDeep == 1 || Config::kSplits > 1) Blocks::synchronize();
    if (is_plain_) {
      store_plainly();
    } else if (col_ < work_.tile.n) {
      output_.is_f32 ? store_anyhow<float>() : store_anyhow<Input>();
    }
    // No block may leave, or load again, while another reads its sums.
    if constexpr (Config::kSplits > 1) Blocks::synchronize();
  }

  // For a block with no tile. The others of its cluster have none either, unless the caller changes
  // the offsets or ids while they are read. Then those must not wait in vain, or read a block that
  // has left.
  __device__ static void stand_by() {
    Blocks::synchronize();
    Blocks::synchronize();
  }

 private:
  __device__ __forceinline__ void share(const typename Grid::Sums& sums) const {
#pragma unroll
    for (int i = 0; i < 2 * Grid::kStrips; ++i) {
      const int strip = i / 2, half = i % 2, row = grid_.row(strip, half);
#pragma unroll
      for (int block = 0; block < Grid::kBlocks; ++block) {
        const float* pair = sums[strip][block][half];
        reinterpret_cast<float2&>(parts_[grid_.part][row][grid_.col(block)]) = {pair[0], pair[1]};
      }
    }
  }

  __device__ float4& mine(int part, int row) const {
    return reinterpret_cast<float4&>(parts_[part][row][col_]);
  }

  template <int kCount, class Term>
  __device__ __forceinline__ static float4 sum_of(Term term) {
    float4 total = term(0);
#pragma unroll
    for (int i = 1; i < kCount; ++i) {
      const float4 next = term(i);
      total = {total.x + next.x, total.y + next.y, total.z + next.z, total.w + next.w};
    }
    return total;
  }

  // Into the first part.
  __device__ __forceinline__ void add_warps() const {
#pragma unroll
    for (int turn = 0; turn < ceil_div(Config::kBlockM, kDown); ++turn) {
      const int row = grid_.thread / kAcross + turn * kDown;
      if (row >= rows_.count) continue;
      mine(0, row) = sum_of<Config::kWarpsDeep>([&](int part) { return mine(part, row); });
    }
  }

  __device__ __forceinline__ Values<kRun> add_blocks(int row) const {
    const float4 total =
        sum_of<Config::kSplits>([&](int rank) { return Blocks::of_block(rank, mine(0, row)); });
    return {total.x, total.y, total.z, total.w};
  }

  __device__ __forceinline__ void store_plainly() const {
#pragma unroll 1
    for (int first = first_row_; first < rows_.count; first += kBatch * kRowStep) {
      int rows[kBatch];
      rows_.at_every<kRowStep>(first, rows);
      Values<kRun> values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        values[i] = add_blocks(rows[i] < 0 ? first : first + i * kRowStep);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
#pragma unroll
        for (int j = 0; j < kRun; ++j) values[i][j] = fmaf(scale_, values[i][j], 0);
        if (rows[i] < 0) continue;
        run_at<kRun>(first_[rows[i] * output_.d.first.row_stride]) = rounded<Input>(values[i]);
      }
      if (kBatch == kTurns) break;
    }
  }

  template <class T>
  __device__ __forceinline__ void store_anyhow() const {
    const int cols = work_.tile.n - col_, computed_n = work_.computed_n - col_;
    const gmm_matrix& whole = output_.d.first;
    const Matrix<T> d =
        Matrix<T>{static_cast<T*>(whole.data), whole.row_stride, whole.col_stride}.from(
            0, work_.tile.col + col_);
    const bool is_run = cols >= kRun && d.col_stride == 1 &&
                        (uintptr_t(d.data) / sizeof(T) | d.row_stride) % kRun == 0;
    const Values<kRun> bias = bias_run<Input, kRun>(output_, work_.tile, col_);
#pragma unroll 1
    for (int row = first_row_; row < rows_.count; row += kRowStep) {
      const Matrix<T> to = d.from(rows_.at(row), 0);
      const Values<kRun> values = finished(add_blocks(row), computed_n, scale_, bias);
      if (is_run) {
        Run<T, kRun>& run = run_at<kRun>(*to.data);
        run = rounded<T>(output_.accumulate ? plus(values, run) : values);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (i < cols) output_.put(to(0, i), values[i]);
      }
    }
  }

  const Grid grid_;
  const Output& output_;
  const small_m::Work<Input>& work_;
  Parts& parts_;
  const small_m::Rows rows_ = work_.rows;
  const float scale_ = work_.scale;
  const int first_row_ = grid_.thread / kAcross * Config::kSplits + Blocks::rank();
  const int col_ = grid_.thread % kAcross * kRun;
  Input* first_;
  bool is_plain_;
};

}  // namespace groupmm::serving
