// The epilogue: scales the accumulators, adds the bias and the old output in f32, and rounds once.
//
// An MFMA leaves each lane with few neighbours in a row. So the accumulators are staged through
// LDS, one sub-tile at a time, and each thread then stores vectors of 8 elements of a row.
#pragma once

#include "mfma.cuh"
#include "operand.cuh"
#include "scales.cuh"

namespace groupmm {

constexpr int kThreads = 4 * kWarpSize;

// An MFMA tile is the square result of one MFMA. Lane l holds part of its column l % 32.
constexpr int kMfmaSize = 32, kMfmaAccumulators = kMfmaSize * kMfmaSize / kWarpSize;

// The row of one of this lane's accumulators.
__device__ inline int row_in_mfma_tile(int accumulator) {
  return 4 * (lane() / kMfmaSize) + 8 * (accumulator / 4) + accumulator % 4;
}

using MfmaAccumulators = Vector<float, kMfmaAccumulators>;

// How a CTA's four waves share a tile: their MFMA tiles are interleaved along both M and N.
template <int kBlockM_, int kBlockN_>
struct WaveGrid {
  static constexpr int kBlockM = kBlockM_, kBlockN = kBlockN_;
  static constexpr int kWavesM = kBlockM > kMfmaSize ? 2 : 1, kWavesN = 4 / kWavesM;
  static constexpr int kRepeatStrideM = kWavesM * kMfmaSize, kRepeatStrideN = kWavesN * kMfmaSize;
  // The MFMA tiles of one wave.
  static constexpr int kRepeatsM = kBlockM / kRepeatStrideM, kRepeatsN = kBlockN / kRepeatStrideN,
                       kMfmaTiles = kRepeatsM * kRepeatsN;

  __device__ static int first_row() { return threadIdx.x / kWarpSize / kWavesN * kMfmaSize; }
  __device__ static int first_col() { return threadIdx.x / kWarpSize % kWavesN * kMfmaSize; }

  // The rest is what `Epilogue` needs to know.
  static constexpr int kThreads = groupmm::kThreads, kSubTileM = kRepeatStrideM, kSubTileN = 128;

  // This thread's part of its wave's MFMA tiles, which are in row-major order.
  using Accumulators = MfmaAccumulators[kMfmaTiles];

  struct alignas(16) SubTile {
    float values[kSubTileM][kSubTileN];

    // Registers cannot be indexed at run time, so each sub-tile has its own branch.
    __device__ __forceinline__ void write(const Accumulators& accumulators, int top, int left) {
      const int row = first_row(), col = first_col() + lane() % kMfmaSize;
#pragma unroll
      for (int mfma = 0; mfma < kMfmaTiles; ++mfma) {
        const int mfma_left = mfma % kRepeatsN * kRepeatStrideN;
        if (top != mfma / kRepeatsN * kSubTileM) continue;
        if (left != mfma_left / kSubTileN * kSubTileN) continue;
#pragma unroll
        for (int i = 0; i < kMfmaAccumulators; ++i) {
          values[row + row_in_mfma_tile(i)][col + mfma_left % kSubTileN] = accumulators[mfma][i];
        }
      }
    }

    __device__ __forceinline__ Vector<float, 8> read(int row, int col) const {
      using Eight = float __attribute__((ext_vector_type(8), aligned(16)));
      return *reinterpret_cast<const Eight*>(&values[row][col]);
    }
  };
};

template <class Input, class Waves>
class Epilogue {
  static constexpr int kSubTileM = Waves::kSubTileM, kSubTileN = Waves::kSubTileN;
  static constexpr int kVectorCols = 8, kThreadsN = kSubTileN / kVectorCols;
  static constexpr int kThreadsM = Waves::kThreads / kThreadsN;

  template <class T>
  using OutputVector = T __attribute__((ext_vector_type(kVectorCols), aligned(16)));

  // A thread's vectors in one sub-tile have the same columns, so they share these.
  struct Columns {
    OutputVector<float> scale, bias;
  };

 public:
  using SubTile = typename Waves::SubTile;
  using Accumulators = typename Waves::Accumulators;

  // The first column of this thread's vectors in each sub-tile.
  __device__ static int my_col() { return threadIdx.x % kThreadsN * kVectorCols; }

  // `sub_tile` may alias the operands' LDS. Only FP8 has `scales`, and the caller has already
  // applied those that `RowScales` covers.
  __device__ __forceinline__ static void store(const Output& output, const Scales& scales,
                                               const Tile& tile, const Accumulators& accumulators,
                                               SubTile& sub_tile) {
    // These loops are not unrolled, so that there is only one copy of the store code.
#pragma nounroll
    for (int left = 0; left < tile.n; left += kSubTileN) {
      const int col = left + my_col();
      const Columns columns = read_columns(output, scales, tile, col);
#pragma nounroll
      for (int top = 0; top < tile.m; top += kSubTileM) {
        __syncthreads();
        sub_tile.write(accumulators, top, left);
        __syncthreads();
        scales.visit<Input>(output, tile, [&](auto d) {
          if (col < tile.n)
            store_from_lds(output, tile, sub_tile, columns, d.from(top, col), top, col);
        });
      }
    }
  }

 private:
  __device__ __forceinline__ static Columns read_columns(const Output& output, const Scales& scales,
                                                         const Tile& tile, int col) {
    Columns columns{};
#pragma unroll
    for (int i = 0; i < kVectorCols; ++i) {
      columns.scale[i] = scales.column_scale<Input>(output, tile, col + i);
    }
    if (tile.group >= output.biased_groups) return columns;
#pragma unroll
    for (int i = 0; i < kVectorCols; ++i)
      columns.bias[i] = scales.bias_at<Input>(output, tile, col + i);
    return columns;
  }

  // Stores this thread's vectors. `d` begins at their first column and the sub-tile's first row.
  template <class T>
  __device__ __forceinline__ static void store_from_lds(const Output& output, const Tile& tile,
                                                        const SubTile& sub_tile,
                                                        const Columns& columns, Matrix<T> d,
                                                        int top, int col) {
    const int rows = min(tile.m - top, kSubTileM), cols = min(tile.n - col, kVectorCols);
    const auto address_bits = reinterpret_cast<uintptr_t>(d.data) | d.row_stride * sizeof(T);
    const bool is_whole = cols == kVectorCols && d.col_stride == 1 && address_bits % 16 == 0;
    const auto [scale, bias] = columns;
#pragma nounroll
    for (int row = threadIdx.x / kThreadsN; row < rows; row += kThreadsM) {
      OutputVector<float> values = sub_tile.read(row, col % kSubTileN);
#pragma unroll
      for (int i = 0; i < kVectorCols; ++i) values[i] = fmaf(scale[i], values[i], bias[i]);
      if (is_whole) {
        put_vector(output, &d(row, 0), values);
      } else {
#pragma nounroll
        for (int i = 0; i < cols; ++i) output.put(d(row, i), values[i]);
      }
    }
  }

  template <class T>
  __device__ __forceinline__ static void put_vector(const Output& output, T* to,
                                                    OutputVector<float> values) {
    // This is the global address space. A store that might alias LDS would stall the next LDS read.
    const auto place = (__attribute__((address_space(1))) OutputVector<T>*)to;
    OutputVector<T> vector;
    if (output.accumulate) {
      vector = *place;
#pragma unroll
      for (int i = 0; i < kVectorCols; ++i) values[i] += upcast<T>(vector[i]);
    }
#pragma unroll
    for (int i = 0; i < kVectorCols; ++i) vector[i] = downcast<T>(values[i]);
    *place = vector;
  }
};

}  // namespace groupmm
