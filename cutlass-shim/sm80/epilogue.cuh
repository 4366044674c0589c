// The sm80 kernel's epilogue: it applies alpha and the bias to the accumulators, and stores D.
#pragma once

#include <cutlass/array.h>

#include "smem_tile.cuh"
#include "warp_layout.cuh"

namespace groupmm::sm80 {

template <class Config>
class Epilogue {
  using Input = typename Config::Input;
  using Warps = WarpLayout<Config>;
  using Accumulators = typename Warps::Accumulators;
  static constexpr int kWarpCols = Warps::kMmasN * Warps::kMmaN;

 public:
  using Staging = float[Config::kThreads / kWarpSize][8][kWarpCols + 4];

  // The first `align_skip` rows of the tile's group belong to earlier groups, and are not stored.
  __device__ Epilogue(const Output& output, const Tile& tile, int align_skip, Staging& staging)
      : output_(output), tile_(tile), first_row_(align_skip - tile.row), staging_(staging) {}

  // `has_aligned_rows` says that D is row-major, and that its rows are aligned to 16 bytes.
  __device__ __forceinline__ void store(Accumulators& acc, bool has_aligned_rows) const {
    scale_and_bias(acc);
    output_.visit<Input>(tile_, [&](auto d) {
      __builtin_assume(__isGlobal(d.data));
      if (has_aligned_rows && tile_.n % Warps::kMmaN == 0) {
        store_vectors(d, acc);
      } else {
        store_elements(d, acc);
      }
    });
  }

 private:
  __device__ bool holds(int row, int col) const {
    return first_row_ <= row && row < tile_.m && col < tile_.n;
  }

  // Calls `visit` with each pair of accumulators in one row of MMAs, and its row and first column.
  template <class Visit>
  __device__ __forceinline__ void for_each_pair(Accumulators& acc, int mma_m, Visit visit) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int mma_n = 0; mma_n < Warps::kMmasN; ++mma_n) {
        visit(acc[mma_m][mma_n][half], warps_.row(mma_m, half), warps_.col(mma_n));
      }
    }
  }

  __device__ __forceinline__ void scale_and_bias(Accumulators& acc) const {
    constexpr int kMmasPerLoad = kWarpSize / Warps::kMmaN;
    const float scale = output_.scale(tile_);
    float loaded[Warps::kMmasN / kMmasPerLoad];
#pragma unroll
    for (int i = 0; i < Warps::kMmasN / kMmasPerLoad; ++i) {
      loaded[i] = output_.bias_at<Input>(tile_, warps_.first_col + i * kWarpSize + warps_.lane);
    }
#pragma unroll
    for (int i = 0; i < 2 * Warps::kMmasN; ++i) {
      const int mma_n = i / 2, side = i % 2;
      const float bias =
          of_lane((warps_.col(mma_n) + side) % kWarpSize, loaded[mma_n / kMmasPerLoad]);
#pragma unroll
      for (int row = 0; row < 2 * Warps::kMmasM; ++row) {
        float& sum = acc[row / 2][mma_n][row % 2][side];
        sum = fmaf(scale, sum, bias);
      }
    }
  }

  // For any strides. Eight rows at a time go through shared memory, so that a short loop stores
  // them.
  template <class T>
  __device__ __forceinline__ void store_elements(Matrix<T> d, const Accumulators& acc) const {
    auto& rows = staging_[warps_.thread / kWarpSize];
    const bool goes_across = d.col_stride <= d.row_stride;
#pragma unroll
    for (int part = 0; part < 2 * Warps::kMmasM; ++part) {
#pragma unroll
      for (int i = 0; i < 2 * Warps::kMmasN; ++i) {
        rows[warps_.lane / 4][warps_.col(i / 2) - warps_.first_col + i % 2] =
            acc[part / 2][i / 2][part % 2][i % 2];
      }
      __syncwarp();
      const int top = warps_.row(part / 2, part % 2) - warps_.lane / 4;
#pragma unroll 1
      for (unsigned i = warps_.lane; i < 8 * kWarpCols; i += kWarpSize) {
        const int down = goes_across ? i / kWarpCols : i % 8;
        const int across = goes_across ? i % kWarpCols : i / 8;
        const int row = top + down, col = warps_.first_col + across;
        if (holds(row, col)) output_.put(d(row, col), rows[down][across]);
      }
      __syncwarp();
    }
  }

  template <class T>
  __device__ __forceinline__ void store_vectors(Matrix<T> d, Accumulators& acc) const {
    using Pair = cutlass::AlignedArray<T, 2>;
    d.col_stride = 1;
#pragma unroll
    for (int mma_m = 0; mma_m < Warps::kMmasM; ++mma_m) {
      // These rows' loads all come before their stores, so that their latencies overlap.
      if (output_.accumulate) {
        for_each_pair(acc, mma_m, [&](float (&pair)[2], int row, int col) {
          Pair old;
          old.clear();
          if (holds(row, col)) old = reinterpret_cast<const Pair&>(d(row, col));
          pair[0] += upcast<T>(old[0]);
          pair[1] += upcast<T>(old[1]);
        });
      }
      if constexpr (std::is_same_v<T, f32>) {
        for_each_pair(acc, mma_m, [&](const float (&pair)[2], int row, int col) {
          if (holds(row, col)) reinterpret_cast<float2&>(d(row, col)) = {pair[0], pair[1]};
        });
      } else {
        store_16_bit(d, acc, mma_m);
      }
    }
  }

  // The four lanes that hold a row would write only half of a 32-byte sector, so they trade pairs
  // until each has eight neighbouring columns.
  template <class T>
  __device__ __forceinline__ void store_16_bit(Matrix<T> d, const Accumulators& acc,
                                               int mma_m) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int first = 0; first < Warps::kMmasN; first += 4) {
        uint32_t words[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float (&pair)[2] = acc[mma_m][first + i][half];
          const auto packed = cutlass::NumericArrayConverter<T, f32, 2>{}({pair[0], pair[1]});
          words[i] = reinterpret_cast<const uint32_t&>(packed);
        }
        transpose_among_four_lanes(words);
        const int row = warps_.row(mma_m, half);
        const int col = warps_.first_col + (first + warps_.lane % 4) * Warps::kMmaN;
        if (holds(row, col)) {
          reinterpret_cast<uint4&>(d(row, col)) = {words[0], words[1], words[2], words[3]};
        }
      }
    }
  }

  __device__ __forceinline__ void transpose_among_four_lanes(uint32_t (&words)[4]) const {
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
      const bool is_upper = warps_.lane & bit;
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

  const Warps warps_;
  const Output& output_;
  const Tile tile_;
  const int first_row_;
  Staging& staging_;
};

}  // namespace groupmm::sm80
