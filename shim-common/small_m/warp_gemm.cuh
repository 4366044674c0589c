// A warp's product, from global memory straight to the registers of its MMAs.
//
// The weights are the MMA's left factor, so that few rows waste little. A sum does not care how its
// depth is ordered or its columns are numbered, so each lane simply takes what lies together.
#pragma once

#include "segments.cuh"
#include "small_m_mma.cuh"

namespace groupmm::small_m {

// Along which dimension the weights are read in vectors. With none, the rows are not either.
enum class Vectors { kAlongDepth, kAcross, kNone };

template <class Config>
class WarpProduct {
  using Input = typename Config::Input;
  static constexpr int kChunk = kVectorBytes / sizeof(Input);
  // A lane has this many neighbouring columns, and one row of each block.
  static constexpr int kLaneCols = Config::kBlockN / Mma::kSide,
                       kBlocks = Config::kBlockM / Mma::kSide;
  static_assert(kLaneCols * sizeof(Input) >= 4 && kLaneCols <= kChunk);

 public:
  static constexpr int kRoundDepth = Config::kSteps * Config::kStepDepth;

  // `weights` begins at the warp's columns, of which there are `cols`.
  __device__ WarpProduct(Mma mma, Matrix<const Input> a, Rows rows, Matrix<const Input> weights,
                         int cols, int depth)
      : mma_(mma),
        weights_(weights.from(0, mma_.index() * kLaneCols)),
        cols_(cols - mma_.index() * kLaneCols),
        depth_(depth),
        depth_stride_(a.col_stride),
        vectors_(vectors_for(a, weights, cols, depth)) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const int row = block * Mma::kSide + mma_.index();
      rows_[block] = row < rows.count ? &a(rows.at(row), 0) : nullptr;
    }
  }

  // Of the rounds of depth it takes `first`, and then every `stride`th.
  __device__ __forceinline__ void multiply(int first, int stride) {
    switch (vectors_) {
      case Vectors::kAlongDepth:
        return run<Vectors::kAlongDepth>(first, stride);
      case Vectors::kAcross:
        return run<Vectors::kAcross>(first, stride);
      case Vectors::kNone:
        return run<Vectors::kNone>(first, stride);
    }
  }

  // Calls `visit` with the row, the column and the value of each of the lane's sums.
  template <class Visit>
  __device__ __forceinline__ void for_each_sum(Visit visit) const {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < kLaneCols / Mma::kColumns * Mma::kAccumulators; ++i) {
        const int mma = i / Mma::kAccumulators, sum = i % Mma::kAccumulators;
        const int col = mma_.weight_index(sum) * kLaneCols + mma * Mma::kColumns + Mma::column(sum);
        visit(block * Mma::kSide + mma_.row_index(sum), col, sums_[block][mma][sum]);
      }
    }
  }

 private:
  // No vector may cross the end of a line, which can be that of an allocation.
  __device__ static Vectors vectors_for(Matrix<const Input> a, Matrix<const Input> weights,
                                        int cols, int depth) {
    const auto suits = [](Matrix<const Input> lines, int length, int vector) {
      const uint64_t places = uintptr_t(lines.data) / sizeof(Input) | lines.row_stride | length;
      return lines.col_stride == 1 && places % vector == 0;
    };
    if (!suits(a, depth, kChunk)) return Vectors::kNone;
    if (suits(weights.transposed(), depth, kChunk)) return Vectors::kAlongDepth;
    return suits(weights, cols, kLaneCols) ? Vectors::kAcross : Vectors::kNone;
  }

  // What is not there counts as zeros.
  template <int kCount>
  __device__ __forceinline__ static Packed<Input, kCount> load(const Input* first, bool is_there) {
    Packed<Input, kCount> loaded{};
    if (is_there) load_global(first, loaded.words);
    return loaded;
  }

  // Shifts a word's worth of single elements into the end of `chunk`, of which `left` are there.
  __device__ __forceinline__ static void append(Vec128<Input>& chunk, const Input* first,
                                                int64_t stride, int left) {
    Vec128<Input> shifted{{chunk.words[1], chunk.words[2], chunk.words[3]}};
#pragma unroll
    for (int i = 0; i < Vec128<Input>::kPerWord; ++i) {
      const auto* element = reinterpret_cast<const Bits<Input>*>(first + i * stride);
      shifted.set(kChunk - Vec128<Input>::kPerWord + i, i < left ? *element : 0);
    }
    chunk = shifted;
  }

  // A chunk of depth of the lane's rows and of its columns, as it was loaded.
  template <Vectors kVectors>
  struct Step {
    static constexpr bool kIsAcross = kVectors == Vectors::kAcross;
    Vec128<Input> rows[kBlocks];
    Packed<Input, kIsAcross ? kLaneCols : kChunk> weights[kIsAcross ? kChunk : kLaneCols];

    __device__ __forceinline__ Vec128<Input> column(int col) const {
      if constexpr (kIsAcross) {
        Vec128<Input> turned{};
#pragma unroll
        for (int i = 0; i < kChunk; ++i) turned.set(i, weights[i].get(col));
        return turned;
      } else {
        return weights[col];
      }
    }
  };

  template <Vectors kVectors>
  __device__ __forceinline__ void fetch(int depth, Step<kVectors>& step) const {
    const int left = depth_ - depth;
    if constexpr (kVectors == Vectors::kNone) {
      step = {};
#pragma unroll 1
      for (int i = 0; i < kChunk; i += Vec128<Input>::kPerWord) {
#pragma unroll
        for (int col = 0; col < kLaneCols; ++col) {
          append(step.weights[col], &weights_(depth + i, col), weights_.row_stride,
                 col < cols_ ? left - i : 0);
        }
#pragma unroll
        for (int block = 0; block < kBlocks; ++block) {
          append(step.rows[block], rows_[block] + (depth + i) * depth_stride_, depth_stride_,
                 rows_[block] ? left - i : 0);
        }
      }
    } else {
      constexpr int kVectorsOfWeights = sizeof step.weights / sizeof *step.weights;
      const int64_t stride = Step<kVectors>::kIsAcross ? weights_.row_stride : weights_.col_stride;
      const Input* next =
          opaque(weights_.data + (Step<kVectors>::kIsAcross ? depth * stride : depth));
#pragma unroll
      for (int i = 0; i < kVectorsOfWeights; ++i, next = opaque(next + stride)) {
        const bool is_there =
            Step<kVectors>::kIsAcross ? i < left && cols_ > 0 : i < cols_ && left > 0;
        step.weights[i] = load<sizeof *step.weights / sizeof(Input)>(next, is_there);
      }
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        step.rows[block] = load<kChunk>(rows_[block] + depth, rows_[block] && left > 0);
      }
    }
  }

  template <Vectors kVectors>
  __device__ __forceinline__ void add(const Step<kVectors>& step) {
#pragma unroll
    for (int mma = 0; mma < kLaneCols / Mma::kColumns; ++mma) {
      Vec128<Input> cols[Mma::kColumns];
#pragma unroll
      for (int i = 0; i < Mma::kColumns; ++i) cols[i] = step.column(mma * Mma::kColumns + i);
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        mma_.add<Input>(cols, step.rows[block], sums_[block][mma]);
      }
    }
  }

  template <Vectors kVectors>
  __device__ __forceinline__ void run(int first, int stride) {
    // Single elements take many registers and instructions, so they go a step at a time.
    constexpr int kTogether = kVectors == Vectors::kNone ? 1 : Config::kSteps;
#pragma unroll 1
    for (int round = first * kRoundDepth; round < depth_; round += stride * kRoundDepth) {
#pragma unroll 1
      for (int depth = round; depth < min(depth_, round + kRoundDepth);
           depth += kTogether * Config::kStepDepth) {
        Step<kVectors> steps[kTogether];
#pragma unroll
        for (int i = 0; i < kTogether; ++i) {
          fetch(depth + i * Config::kStepDepth + mma_.quarter() * kChunk, steps[i]);
        }
#pragma unroll
        for (const Step<kVectors>& step : steps) add(step);
      }
    }
  }

  const Mma mma_;
  const Matrix<const Input> weights_;
  const int cols_, depth_;
  const int64_t depth_stride_;
  const Vectors vectors_;
  const Input* rows_[kBlocks];  // null past the tile's
  float sums_[kBlocks][kLaneCols / Mma::kColumns][Mma::kAccumulators] = {};
};

}  // namespace groupmm::small_m
