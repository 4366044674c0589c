// Writes the warps' accumulators to the output. Where warps have shared K (sliced-K), theirs are
// added in a fixed order.
#pragma once

#include "segments.cuh"
#include "small_m_mma.cuh"

namespace groupmm::small_m {

// Warp w has part `w % splits` of K, and part `w / splits` of the tile's columns.
template <class Config>
using Partials = float[Config::kWarps][Config::kBlockM][Config::kBlockN + 4];

template <class Config>
struct Epilogue {
  using Input = typename Config::Input;
  static constexpr int kThreads = Config::kWarps * kWarpSize;

  const Output& output;
  const Tile& tile;  // its rows are in `rows`, and its columns are all that are written
  Rows rows;
  int computed_n, split_bits;
  float scale;
  const Partials<Config>& partial;

  // The whole CTA calls it.
  __device__ __forceinline__ void store() const {
    output.visit<Input>(tile, [&](auto d) {
      constexpr int kVector = kVectorBytes / sizeof *d.data;
      const uint64_t places =
          uintptr_t(d.data) / sizeof *d.data | d.row_stride | tile.n | computed_n;
      if (d.col_stride == 1 && places % kVector == 0) {
        store_vectors<kVector>(d);
      } else {
        store_vectors<1>(d);
      }
    });
  }

 private:
  template <class T>
  __device__ static float value_of(Bits<T> bits) {
    return upcast(reinterpret_cast<const T&>(bits));
  }

  template <int kLength, class T>
  __device__ __forceinline__ Packed<T, kLength> finish(int row, int col,
                                                       Packed<T, kLength> old) const {
    float totals[kLength] = {};
#pragma unroll 1
    for (int split = 0; split < 1 << split_bits && col < computed_n; ++split) {
      const float* part =
          &partial[(col / Config::kBlockN << split_bits) + split][row][col % Config::kBlockN];
      part = static_cast<const float*>(__builtin_assume_aligned(part, kLength > 1 ? 16 : 4));
#pragma unroll
      for (int i = 0; i < kLength; ++i) totals[i] += part[i];
    }
    Packed<T, kLength> rounded{};
#pragma unroll
    for (int i = 0; i < kLength; ++i) {
      // With K = 0 the result stays +0, whatever the scale is.
      const float value = fmaf(col < computed_n ? scale : 0, totals[i], 0);
      const T element = downcast<T>(output.accumulate ? value + value_of<T>(old.get(i)) : value);
      rounded.set(i, reinterpret_cast<const Bits<T>&>(element));
    }
    return rounded;
  }

  // A thread keeps its columns, and goes down the rows.
  template <int kLength, class T>
  __device__ __forceinline__ void store_vectors(Matrix<T> d) const {
    using Vector = Packed<T, kLength>;
    using Stored = std::conditional_t<kLength == 1, Bits<T>, Vector>;
    // So many loads of the old output wait together.
    constexpr int kBatch = kLength == 1 ? 1 : 2;
    constexpr int kMostAcross = Config::kWarps * Config::kBlockN / kLength;
    static_assert(kMostAcross <= kThreads);
    const unsigned thread = opaque(threadIdx.x), across = kMostAcross >> split_bits;
    const int col = (thread & (across - 1)) * kLength,
              row_step = kThreads / kMostAcross << split_bits;
    if (col >= tile.n) return;
#pragma unroll 1
    for (int first = (thread << split_bits) / kMostAcross; first < rows.count;
         first += kBatch * row_step) {
      Stored* places[kBatch] = {};
      Vector olds[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * row_step;
        if (row < rows.count) places[i] = reinterpret_cast<Stored*>(&d(rows.at(row), col));
        if (places[i] && output.accumulate) olds[i] = Vector{*places[i]};
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (!places[i]) continue;
        const Vector result = finish<kLength, T>(first + i * row_step, col, olds[i]);
        if constexpr (kLength == 1) {
          *places[i] = result.get(0);
        } else {
          *places[i] = result;
        }
      }
    }
  }
};

}  // namespace groupmm::small_m
