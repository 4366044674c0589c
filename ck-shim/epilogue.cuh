// From a tile's sums to its output: scales, adds the bias and the old value in f32, and rounds
// once.
//
// A matrix core leaves a lane with one column of a block, so the sums cross LDS, a strip at a time,
// and each thread stores runs of a row.
#pragma once

#include "operand.cuh"
#include "scales.cuh"
#include "warp.cuh"

namespace groupmm {

constexpr int kThreads = 4 * kWarpSize;

// One MFMA's result is a square block, of which lane l has column l % 32.
constexpr int kBlockSide = 32, kBlockSums = kBlockSide * kBlockSide / kWarpSize;

// The row of one of this lane's sums.
__device__ inline int row_in_block(int sum) {
  return 4 * (lane() / kBlockSide) + 8 * (sum / 4) + sum % 4;
}

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));
using BlockSums = Vector<float, kBlockSums>;

// How four waves share a tile: they take its blocks in turn, both down and across.
template <int kRows_, int kCols_>
struct WaveGrid {
  static constexpr int kRows = kRows_, kCols = kCols_;
  static constexpr int kWavesDown = kRows > kBlockSide ? 2 : 1, kWavesAcross = 4 / kWavesDown;
  static constexpr int kRowStep = kWavesDown * kBlockSide, kColStep = kWavesAcross * kBlockSide;
  // The blocks of one wave.
  static constexpr int kDown = kRows / kRowStep, kAcross = kCols / kColStep,
                       kBlocks = kDown * kAcross;

  __device__ static int first_row() { return threadIdx.x / kWarpSize / kWavesAcross * kBlockSide; }
  __device__ static int first_col() { return threadIdx.x / kWarpSize % kWavesAcross * kBlockSide; }
};

template <class Input, class Waves>
class Epilogue {
  static constexpr int kStripRows = Waves::kRowStep, kStripCols = 128;
  static constexpr int kRunCols = 8, kRunsAcross = kStripCols / kRunCols;
  static constexpr int kRunsDown = kThreads / kRunsAcross;

  template <class T>
  using Run = T __attribute__((ext_vector_type(kRunCols), aligned(16)));

  // What all of a thread's runs in one strip share.
  struct Columns {
    Run<float> scale, bias;
  };

 public:
  struct alignas(16) Strip {
    float sums[kStripRows][kStripCols];
  };

  // This thread's part of its wave's blocks, row by row.
  using Sums = BlockSums[Waves::kBlocks];

  // Where this thread's runs begin in each strip.
  __device__ static int my_col() { return threadIdx.x % kRunsAcross * kRunCols; }

  // The strip may share LDS with the operands. Only FP8 has `scales`, and its sums already have
  // those of their rows.
  __device__ __forceinline__ static void store(const Output& output, const Scales& scales,
                                               const Tile& tile, const Sums& sums, Strip& strip) {
    // These loops stay rolled, so that there is one copy of the code that stores.
#pragma nounroll
    for (int left = 0; left < tile.n; left += kStripCols) {
      const int col = left + my_col();
      const Columns columns = read_columns(output, scales, tile, col);
#pragma nounroll
      for (int top = 0; top < tile.m; top += kStripRows) {
        __syncthreads();
        stage(sums, top, left, strip);
        __syncthreads();
        scales.visit<Input>(output, tile, [&](auto d) {
          if (col < tile.n) drain(output, tile, strip, columns, d.from(top, col), top, col);
        });
      }
    }
  }

 private:
  __device__ __forceinline__ static Columns read_columns(const Output& output, const Scales& scales,
                                                         const Tile& tile, int col) {
    Columns columns{};
#pragma unroll
    for (int i = 0; i < kRunCols; ++i) {
      columns.scale[i] = scales.column_scale<Input>(output, tile, col + i);
    }
    if (tile.group >= output.biased_groups) return columns;
#pragma unroll
    for (int i = 0; i < kRunCols; ++i)
      columns.bias[i] = scales.bias_at<Input>(output, tile, col + i);
    return columns;
  }

  // Registers cannot be indexed at run time, so each strip has its own branch.
  __device__ __forceinline__ static void stage(const Sums& sums, int top, int left, Strip& strip) {
    const int row = Waves::first_row();
    const int col = Waves::first_col() + lane() % kBlockSide;
#pragma unroll
    for (int block = 0; block < Waves::kBlocks; ++block) {
      const int block_left = block % Waves::kAcross * Waves::kColStep;
      if (top != block / Waves::kAcross * kStripRows) continue;
      if (left != block_left / kStripCols * kStripCols) continue;
#pragma unroll
      for (int i = 0; i < kBlockSums; ++i) {
        strip.sums[row + row_in_block(i)][col + block_left % kStripCols] = sums[block][i];
      }
    }
  }

  // Stores this thread's runs of the strip. `d` begins at their column and the strip's top.
  template <class T>
  __device__ __forceinline__ static void drain(const Output& output, const Tile& tile,
                                               const Strip& strip, const Columns& columns,
                                               Matrix<T> d, int top, int col) {
    const int rows = min(tile.m - top, kStripRows), cols = min(tile.n - col, kRunCols);
    const auto address_bits = reinterpret_cast<uintptr_t>(d.data) | d.row_stride * sizeof(T);
    const bool is_whole = cols == kRunCols && d.col_stride == 1 && address_bits % 16 == 0;
    const auto [scale, bias] = columns;
#pragma nounroll
    for (int row = threadIdx.x / kRunsAcross; row < rows; row += kRunsDown) {
      Run<float> values = *reinterpret_cast<const Run<float>*>(&strip.sums[row][col % kStripCols]);
#pragma unroll
      for (int i = 0; i < kRunCols; ++i) values[i] = fmaf(scale[i], values[i], bias[i]);
      if (is_whole) {
        put_run(output, &d(row, 0), values);
      } else {
#pragma nounroll
        for (int i = 0; i < cols; ++i) output.put(d(row, i), values[i]);
      }
    }
  }

  template <class T>
  __device__ __forceinline__ static void put_run(const Output& output, T* to, Run<float> values) {
    // A store that might be to LDS would hold up the next read of the strip.
    const auto place = (__attribute__((address_space(1))) Run<T>*)to;
    Run<T> run;
    if (output.accumulate) {
      run = *place;
#pragma unroll
      for (int i = 0; i < kRunCols; ++i) values[i] += upcast<T>(run[i]);
    }
#pragma unroll
    for (int i = 0; i < kRunCols; ++i) run[i] = downcast<T>(values[i]);
    *place = run;
  }
};

}  // namespace groupmm
