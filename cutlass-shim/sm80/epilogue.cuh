// From a thread's sums to the output.
#pragma once

#include <cutlass/array.h>

#include "slab.cuh"
#include "warps.cuh"

namespace groupmm::sm80 {

template <class Config>
class Epilogue {
  using Input = typename Config::Input;
  using Grid = Warps<Config>;
  using Sums = typename Grid::Sums;
  static constexpr int kWarpCols = Grid::kBlocks * Grid::kBlockCols;

 public:
  using Scratch = float[Config::kThreads / kWarpSize][8][kWarpCols + 4];

  // The first `lead` rows of the tile's group belong to others.
  __device__ Epilogue(const Output& output, const Tile& tile, int lead, Scratch& scratch)
      : output_(output), tile_(tile), first_row_(lead - tile.row), scratch_(scratch) {}

  // `has_aligned_rows` says that the output is row-major, and that its rows begin on chunks.
  __device__ __forceinline__ void store(Sums& sums, bool has_aligned_rows) const {
    scale_and_bias(sums);
    output_.visit<Input>(tile_, [&](auto d) {
      __builtin_assume(__isGlobal(d.data));
      if (has_aligned_rows && tile_.n % Grid::kBlockCols == 0) {
        store_blocks(d, sums);
      } else {
        store_elements(d, sums);
      }
    });
  }

 private:
  __device__ bool holds(int row, int col) const {
    return first_row_ <= row && row < tile_.m && col < tile_.n;
  }

  // Calls `visit` with each of a strip's pairs, its row and its first column.
  template <class Visit>
  __device__ __forceinline__ void for_each_pair(Sums& sums, int strip, Visit visit) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int block = 0; block < Grid::kBlocks; ++block) {
        visit(sums[strip][block][half], grid_.row(strip, half), grid_.col(block));
      }
    }
  }

  __device__ __forceinline__ void scale_and_bias(Sums& sums) const {
    constexpr int kBlocksPerLoad = kWarpSize / Grid::kBlockCols;
    const float scale = output_.scale(tile_);
    float loaded[Grid::kBlocks / kBlocksPerLoad];
#pragma unroll
    for (int i = 0; i < Grid::kBlocks / kBlocksPerLoad; ++i) {
      loaded[i] = output_.bias_at<Input>(tile_, grid_.first_col + i * kWarpSize + grid_.lane);
    }
#pragma unroll
    for (int i = 0; i < 2 * Grid::kBlocks; ++i) {
      const int block = i / 2, side = i % 2;
      const float bias =
          of_lane((grid_.col(block) + side) % kWarpSize, loaded[block / kBlocksPerLoad]);
#pragma unroll
      for (int row = 0; row < 2 * Grid::kStrips; ++row) {
        float& sum = sums[row / 2][block][row % 2][side];
        sum = fmaf(scale, sum, bias);
      }
    }
  }

  // Any strides. Eight rows at a time pass through shared memory, so that a short loop stores them.
  template <class T>
  __device__ __forceinline__ void store_elements(Matrix<T> d, const Sums& sums) const {
    auto& rows = scratch_[grid_.thread / kWarpSize];
    const bool goes_across = d.col_stride <= d.row_stride;
#pragma unroll
    for (int part = 0; part < 2 * Grid::kStrips; ++part) {
#pragma unroll
      for (int i = 0; i < 2 * Grid::kBlocks; ++i) {
        rows[grid_.lane / 4][grid_.col(i / 2) - grid_.first_col + i % 2] =
            sums[part / 2][i / 2][part % 2][i % 2];
      }
      __syncwarp();
      const int top = grid_.row(part / 2, part % 2) - grid_.lane / 4;
#pragma unroll 1
      for (unsigned i = grid_.lane; i < 8 * kWarpCols; i += kWarpSize) {
        const int down = goes_across ? i / kWarpCols : i % 8;
        const int across = goes_across ? i % kWarpCols : i / 8;
        const int row = top + down, col = grid_.first_col + across;
        if (holds(row, col)) output_.put(d(row, col), rows[down][across]);
      }
      __syncwarp();
    }
  }

  template <class T>
  __device__ __forceinline__ void store_blocks(Matrix<T> d, Sums& sums) const {
    using Pair = cutlass::AlignedArray<T, 2>;
    d.col_stride = 1;
#pragma unroll
    for (int strip = 0; strip < Grid::kStrips; ++strip) {
      // All of a strip's loads come before its stores, so that they wait together.
      if (output_.accumulate) {
        for_each_pair(sums, strip, [&](float (&pair)[2], int row, int col) {
          Pair old;
          old.clear();
          if (holds(row, col)) old = reinterpret_cast<const Pair&>(d(row, col));
          pair[0] += upcast<T>(old[0]);
          pair[1] += upcast<T>(old[1]);
        });
      }
      if constexpr (std::is_same_v<T, f32>) {
        for_each_pair(sums, strip, [&](const float (&pair)[2], int row, int col) {
          if (holds(row, col)) reinterpret_cast<float2&>(d(row, col)) = {pair[0], pair[1]};
        });
      } else {
        store_narrow(d, sums, strip);
      }
    }
  }

  // A row's four lanes would write only half of a sector, so they trade pairs until each has a
  // block.
  template <class T>
  __device__ __forceinline__ void store_narrow(Matrix<T> d, const Sums& sums, int strip) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int first = 0; first < Grid::kBlocks; first += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float (&pair)[2] = sums[strip][first + i][half];
          const auto narrowed = cutlass::NumericArrayConverter<T, f32, 2>{}({pair[0], pair[1]});
          words[i] = reinterpret_cast<const uint32_t&>(narrowed);
        }
        transpose_among_four_lanes(words);
        const int row = grid_.row(strip, half);
        const int col = grid_.first_col + (first + grid_.lane % 4) * Grid::kBlockCols;
        if (holds(row, col)) {
          reinterpret_cast<uint4&>(d(row, col)) = {words[0], words[1], words[2], words[3]};
        }
      }
    }
  }

  __device__ __forceinline__ void transpose_among_four_lanes(uint32_t (&words)[4]) const {
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
      const bool is_upper = grid_.lane & bit;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i & bit) continue;
        const uint32_t low = words[i], high = words[i | bit];
        const uint32_t traded = __shfl_xor_sync(kAllLanes, is_upper ? low : high, bit);
        words[i] = is_upper ? traded : low;
        words[i | bit] = is_upper ? high : traded;
      }
    }
  }

  const Grid grid_;
  const Output& output_;
  const Tile tile_;
  const int first_row_;
  Scratch& scratch_;
};

}  // namespace groupmm::sm80
