// From the warps' sums to the output. Those of a split depth are added in a fixed order.
#pragma once

#include "segments.cuh"
#include "small_m_mma.cuh"

namespace groupmm::small_m {

// Warp w has part `w % splits` of the depth, and part `w / splits` of the tile's columns.
template <class Config>
using PartialSums = float[Config::kWarps][Config::kBlockM][Config::kBlockN + 4];

template <class Config>
struct Epilogue {
  using Input = typename Config::Input;
  static constexpr int kThreads = Config::kWarps * kWarpSize;

  const Output& output;
  const Tile& tile;  // its rows are in `rows`, and its columns are all that are written
  Rows rows;
  int computed_n, split_bits;
  float scale;
  const PartialSums<Config>& partial;

  // The whole block calls it.
  __device__ __forceinline__ void store() const {
    output.visit<Input>(tile, [&](auto d) {
      constexpr int kChunk = kVectorBytes / sizeof *d.data;
      const uint64_t places =
          uintptr_t(d.data) / sizeof *d.data | d.row_stride | tile.n | computed_n;
      if (d.col_stride == 1 && places % kChunk == 0) {
        store_runs<kChunk>(d);
      } else {
        store_runs<1>(d);
      }
    });
  }

 private:
  template <class T>
  __device__ static float value_of(Bits<T> bits) {
    return upcast(reinterpret_cast<const T&>(bits));
  }

  template <int kRun, class T>
  __device__ __forceinline__ Packed<T, kRun> finish(int row, int col, Packed<T, kRun> old) const {
    float sums[kRun] = {};
#pragma unroll 1
    for (int split = 0; split < 1 << split_bits && col < computed_n; ++split) {
      const float* part =
          &partial[(col / Config::kBlockN << split_bits) + split][row][col % Config::kBlockN];
      part = static_cast<const float*>(__builtin_assume_aligned(part, kRun > 1 ? 16 : 4));
#pragma unroll
      for (int i = 0; i < kRun; ++i) sums[i] += part[i];
    }
    Packed<T, kRun> rounded{};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      // An empty sum stays +0 whatever the scale is.
      const float value = fmaf(col < computed_n ? scale : 0, sums[i], 0);
      const T narrowed = downcast<T>(output.accumulate ? value + value_of<T>(old.get(i)) : value);
      rounded.set(i, reinterpret_cast<const Bits<T>&>(narrowed));
    }
    return rounded;
  }

  // A thread keeps its columns, and goes down the rows.
  template <int kRun, class T>
  __device__ __forceinline__ void store_runs(Matrix<T> d) const {
    using Run = Packed<T, kRun>;
    using Stored = std::conditional_t<kRun == 1, Bits<T>, Run>;
    // So many loads of the old output wait together.
    constexpr int kBatch = kRun == 1 ? 1 : 2;
    constexpr int kMostAcross = Config::kWarps * Config::kBlockN / kRun;
    static_assert(kMostAcross <= kThreads);
    const unsigned thread = opaque(threadIdx.x), across = kMostAcross >> split_bits;
    const int col = (thread & (across - 1)) * kRun, row_step = kThreads / kMostAcross << split_bits;
    if (col >= tile.n) return;
#pragma unroll 1
    for (int first = (thread << split_bits) / kMostAcross; first < rows.count;
         first += kBatch * row_step) {
      Stored* places[kBatch] = {};
      Run olds[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * row_step;
        if (row < rows.count) places[i] = reinterpret_cast<Stored*>(&d(rows.at(row), col));
        if (places[i] && output.accumulate) olds[i] = Run{*places[i]};
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (!places[i]) continue;
        const Run result = finish<kRun, T>(first + i * row_step, col, olds[i]);
        if constexpr (kRun == 1) {
          *places[i] = result.get(0);
        } else {
          *places[i] = result;
        }
      }
    }
  }
};

}  // namespace groupmm::small_m
