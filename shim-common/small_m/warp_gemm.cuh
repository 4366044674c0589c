// A warp's GEMM, from global memory straight to the registers of its MMAs.
//
// The weights are the MMA's A operand, so that few rows waste little. K may be permuted if A and B
// agree, and so may the columns, so each lane loads 16 contiguous bytes.
#pragma once

#include "segments.cuh"
#include "small_m_mma.cuh"

namespace groupmm::small_m {

// Along which dimension the weights are read in vectors. With none, the rows are not either.
enum class Vectors { kAlongK, kAlongN, kNone };

template <class Config>
class WarpGemm {
  using Input = typename Config::Input;
  static constexpr int kVector = kVectorBytes / sizeof(Input);
  // A lane has this many neighbouring columns, and one row in each `Mma::kSide` of the tile's.
  static constexpr int kLaneCols = Config::kBlockN / Mma::kSide,
                       kRowsPerLane = Config::kBlockM / Mma::kSide;
  static constexpr int kBlockK = Config::kBlockK;
  static_assert(kLaneCols * sizeof(Input) >= 4 && kLaneCols <= kVector);

 public:
  // `weights` begins at the warp's columns, of which there are `cols`.
  __device__ WarpGemm(Mma mma, Matrix<const Input> a, Rows rows, Matrix<const Input> weights,
                      int cols, int k)
      : mma_(mma),
        weights_(weights.from(0, mma_.index() * kLaneCols)),
        cols_(cols - mma_.index() * kLaneCols),
        k_(k),
        k_stride_(a.col_stride),
        vectors_(vectors_for(a, weights, cols, k)) {
#pragma unroll
    for (int part = 0; part < kRowsPerLane; ++part) {
      const int row = part * Mma::kSide + mma_.index();
      rows_[part] = row < rows.count ? &a(rows.at(row), 0) : nullptr;
    }
  }

  // Of the k-blocks it takes `first`, and then every `stride`th.
  __device__ __forceinline__ void multiply(int first, int stride) {
    switch (vectors_) {
      case Vectors::kAlongK:
        return run<Vectors::kAlongK>(first, stride);
      case Vectors::kAlongN:
        return run<Vectors::kAlongN>(first, stride);
      case Vectors::kNone:
        return run<Vectors::kNone>(first, stride);
    }
  }

  // Calls `visit` with the row, the column and the value of each of the lane's accumulators.
  template <class Visit>
  __device__ __forceinline__ void for_each_accumulator(Visit visit) const {
#pragma unroll
    for (int part = 0; part < kRowsPerLane; ++part) {
#pragma unroll
      for (int i = 0; i < kLaneCols / Mma::kColumns * Mma::kAccumulators; ++i) {
        const int mma = i / Mma::kAccumulators, accumulator = i % Mma::kAccumulators;
        const int col = mma_.weight_index(accumulator) * kLaneCols + mma * Mma::kColumns +
                        Mma::column(accumulator);
        visit(part * Mma::kSide + mma_.row_index(accumulator), col,
              accumulators_[part][mma][accumulator]);
      }
    }
  }

 private:
  // No vector may cross the end of the contiguous dimension, which can be that of an allocation.
  __device__ static Vectors vectors_for(Matrix<const Input> a, Matrix<const Input> weights,
                                        int cols, int k) {
    const auto suits = [](Matrix<const Input> matrix, int length, int vector) {
      const uint64_t places = uintptr_t(matrix.data) / sizeof(Input) | matrix.row_stride | length;
      return matrix.col_stride == 1 && places % vector == 0;
    };
    if (!suits(a, k, kVector)) return Vectors::kNone;
    if (suits(weights.transposed(), k, kVector)) return Vectors::kAlongK;
    return suits(weights, cols, kLaneCols) ? Vectors::kAlongN : Vectors::kNone;
  }

  // What is not there counts as zeros.
  template <int kCount>
  __device__ __forceinline__ static Packed<Input, kCount> load(const Input* first, bool is_there) {
    Packed<Input, kCount> loaded{};
    if (is_there) load_global(first, loaded.words);
    return loaded;
  }

  // Shifts a word's worth of single elements into the end of `vector`, of which `left` are there.
  __device__ __forceinline__ static void append(Vec128<Input>& vector, const Input* first,
                                                int64_t stride, int left) {
    Vec128<Input> shifted{{vector.words[1], vector.words[2], vector.words[3]}};
#pragma unroll
    for (int i = 0; i < Vec128<Input>::kPerWord; ++i) {
      const auto* element = reinterpret_cast<const Bits<Input>*>(first + i * stride);
      shifted.set(kVector - Vec128<Input>::kPerWord + i, i < left ? *element : 0);
    }
    vector = shifted;
  }

  // One MMA k-step of the lane's rows and of its columns, as it was loaded.
  template <Vectors kVectors>
  struct Fragments {
    static constexpr bool kIsAlongN = kVectors == Vectors::kAlongN;
    Vec128<Input> rows[kRowsPerLane];
    Packed<Input, kIsAlongN ? kLaneCols : kVector> weights[kIsAlongN ? kVector : kLaneCols];

    __device__ __forceinline__ Vec128<Input> column(int col) const {
      if constexpr (kIsAlongN) {
        Vec128<Input> turned{};
#pragma unroll
        for (int i = 0; i < kVector; ++i) turned.set(i, weights[i].get(col));
        return turned;
      } else {
        return weights[col];
      }
    }
  };

  template <Vectors kVectors>
  __device__ __forceinline__ void fetch(int k, Fragments<kVectors>& fragments) const {
    const int left = k_ - k;
    if constexpr (kVectors == Vectors::kNone) {
      fragments = {};
#pragma unroll 1
      for (int i = 0; i < kVector; i += Vec128<Input>::kPerWord) {
#pragma unroll
        for (int col = 0; col < kLaneCols; ++col) {
          append(fragments.weights[col], &weights_(k + i, col), weights_.row_stride,
                 col < cols_ ? left - i : 0);
        }
#pragma unroll
        for (int part = 0; part < kRowsPerLane; ++part) {
          append(fragments.rows[part], rows_[part] + (k + i) * k_stride_, k_stride_,
                 rows_[part] ? left - i : 0);
        }
      }
    } else {
      constexpr int kVectorsOfWeights = sizeof fragments.weights / sizeof *fragments.weights;
      const int64_t stride =
          Fragments<kVectors>::kIsAlongN ? weights_.row_stride : weights_.col_stride;
      const Input* next = opaque(weights_.data + (Fragments<kVectors>::kIsAlongN ? k * stride : k));
#pragma unroll
      for (int i = 0; i < kVectorsOfWeights; ++i, next = opaque(next + stride)) {
        const bool is_there =
            Fragments<kVectors>::kIsAlongN ? i < left && cols_ > 0 : i < cols_ && left > 0;
        fragments.weights[i] = load<sizeof *fragments.weights / sizeof(Input)>(next, is_there);
      }
#pragma unroll
      for (int part = 0; part < kRowsPerLane; ++part) {
        fragments.rows[part] = load<kVector>(rows_[part] + k, rows_[part] && left > 0);
      }
    }
  }

  template <Vectors kVectors>
  __device__ __forceinline__ void add(const Fragments<kVectors>& fragments) {
#pragma unroll
    for (int mma = 0; mma < kLaneCols / Mma::kColumns; ++mma) {
      Vec128<Input> cols[Mma::kColumns];
#pragma unroll
      for (int i = 0; i < Mma::kColumns; ++i) cols[i] = fragments.column(mma * Mma::kColumns + i);
#pragma unroll
      for (int part = 0; part < kRowsPerLane; ++part) {
        mma_.add<Input>(cols, fragments.rows[part], accumulators_[part][mma]);
      }
    }
  }

  template <Vectors kVectors>
  __device__ __forceinline__ void run(int first, int stride) {
    // Single elements take many registers and instructions, so they go one MMA k-step at a time.
    constexpr int kTogether = kVectors == Vectors::kNone ? 1 : Config::kMmaSteps;
#pragma unroll 1
    for (int k_block = first * kBlockK; k_block < k_; k_block += stride * kBlockK) {
#pragma unroll 1
      for (int k = k_block; k < min(k_, k_block + kBlockK); k += kTogether * Config::kMmaK) {
        Fragments<kVectors> batch[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          fetch(k + i * Config::kMmaK + mma_.quarter() * kVector, batch[i]);
        }
#pragma unroll
        for (const Fragments<kVectors>& fragments : batch) add(fragments);
      }
    }
  }

  const Mma mma_;
  const Matrix<const Input> weights_;
  const int cols_, k_;
  const int64_t k_stride_;
  const Vectors vectors_;
  const Input* rows_[kRowsPerLane];  // null past the tile's
  float accumulators_[kRowsPerLane][kLaneCols / Mma::kColumns][Mma::kAccumulators] = {};
};

}  // namespace groupmm::small_m
