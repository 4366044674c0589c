// The N-loop's epilogue. It stores straight from registers, so that the stages can go on loading.
//
// D has the inputs' type. Its rows are whole 16-byte vectors, and no rank limits them.
#pragma once

#include "address.cuh"
#include "small_m/work.cuh"
#include "stage.cuh"
#include "vectors.cuh"

namespace groupmm::decode {

// `kPermutesN` says that the copy of B has permuted the columns, so that a thread's accumulators
// are already neighbours.
template <class Config, bool kPermutesN>
class NLoopEpilogue {
  using Input = typename Config::Input;
  using Warps = WarpLayout<Config>;
  using Accumulators = typename Warps::Accumulators;
  // Four lanes hold a span of 32 columns, which is four MMAs, and each stores one vector of it.
  static constexpr int kVector = 8, kSpan = 32, kSpans = Warps::kWarpN / kSpan;
  static constexpr int kThreadRows = 2 * Warps::kMmasM, kVectors = kSpans * kThreadRows;
  // How many vectors of the old D are loaded before the mainloop. More would not fit the registers.
  static constexpr int kEarly = std::min(kVectors, 4);
  static_assert(Config::kWarpsK == 1 && Warps::kWarpN % kSpan == 0);
  static_assert(Config::kWarpsM == 1 || Warps::kMmasM == 1, "a thread's rows are 8 apart");

 public:
  struct OldVectors {
    Vector<Input, kVector> vectors[kVectors];
  };

  __device__ NLoopEpilogue(const Warps& warps, const Output& output,
                           const small_m::Work<Input>& work)
      : warps_(warps), output_(output), work_(work) {
    work.rows.template at_every<8>(warps.row(0, 0), rows_);
  }

  // Prefetches the old D of the tile at `col` to L2.
  __device__ __forceinline__ void prefetch(int col) const {
    constexpr int kCacheLine = 128 / sizeof(Input), kThreadsAcross = Config::kBlockN / kCacheLine;
    const int row = warps_.thread / kThreadsAcross,
              first = col + warps_.thread % kThreadsAcross * kCacheLine;
    if (!output_.accumulate || row >= work_.rows.count || first >= work_.tile.n) return;
    prefetch_to_l2(&at(work_.rows.at(row), first - first_col_));
  }

  // Loads the first vectors of the old D of the tile at `col`. The mainloop hides the latency.
  __device__ __forceinline__ OldVectors read_early(int col) const {
    OldVectors old_d{};
    if (output_.accumulate) read_old<0, kEarly>(col, old_d);
    return old_d;
  }

  __device__ __forceinline__ void store(int col, Accumulators& acc, OldVectors old_d) const {
    float scale = effective_alpha(work_.scale, work_.computed_n);
    if (work_.tile.group < output_.biased_groups) {
      add_bias(col, scale, acc);
      scale = 1;
    }
    const auto store_vectors = [&](auto finish) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        Values<kVector> values = gather(acc, i / kSpans, i % kSpans);
#pragma unroll
        for (int j = 0; j < kVector; ++j) values[j] = fmaf(scale, values[j], 0);
        const auto result = downcast_vector<Input>(finish(values, old_d.vectors[i]));
        if (has(col, i)) vector(col, i) = result;
      }
    };
    if (!output_.accumulate) return store_vectors([](auto values, auto) { return values; });
    read_old<kEarly, kVectors>(col, old_d);
    store_vectors([](auto values, auto old) { return plus(values, old); });
  }

 private:
  // `col` counts from the thread's first.
  __device__ Input& at(unsigned row, int col) const {
    return *strided_at(first_ + col, ld_bytes_, row);
  }

  // A thread's vectors are numbered across its spans, and then down its rows.
  __device__ bool has(int col, int i) const {
    return rows_[i / kSpans] >= 0 && col + i % kSpans * kSpan < cols_;
  }
  __device__ Vector<Input, kVector>& vector(int col, int i) const {
    return vector_at<kVector>(at(rows_[i / kSpans], col + i % kSpans * kSpan));
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void read_old(int col, OldVectors& old_d) const {
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      old_d.vectors[i] = {};
      if (has(col, i)) old_d.vectors[i] = vector(col, i);
    }
  }

  // Each lane loads the bias of one column of a span.
  __device__ __forceinline__ void add_bias(int col, float scale, Accumulators& acc) const {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const float loaded =
          output_.bias_at<Input>(work_.tile, col + warps_.first_col + span * kSpan + warps_.lane);
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        const int quarter = warps_.lane % 4, mma_n = i / 2, side = i % 2;
        const float bias =
            of_lane(kPermutesN ? quarter * kVector + i : mma_n * 8 + quarter * 2 + side, loaded);
#pragma unroll
        for (int row = 0; row < kThreadRows; ++row) {
          float& sum = acc[row / 2][span * 4 + mma_n][row % 2][side];
          sum = fmaf(scale, sum, bias);
        }
      }
    }
  }

  __device__ __forceinline__ Values<kVector> gather(const Accumulators& acc, int row,
                                                    int span) const {
    Values<kVector> values;
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = acc[row / 2][span * 4 + i / 2][row % 2][i % 2];
    // Four lanes transpose their four pairs.
#pragma unroll
    for (int bit = 1; bit < 4 && !kPermutesN; bit *= 2) {
      const bool is_upper = warps_.lane & bit;
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (i / 2 & bit) continue;
        const float lower = values[i], upper = values[i + 2 * bit];
        const float other = __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, bit);
        values[i] = is_upper ? other : lower;
        values[i + 2 * bit] = is_upper ? upper : other;
      }
    }
    return values;
  }

  const Warps warps_;
  const Output& output_;
  const small_m::Work<Input>& work_;
  const int first_col_ = warps_.first_col + warps_.lane % 4 * kVector;
  const int cols_ = work_.tile.n - first_col_;
  Input* const first_ = static_cast<Input*>(output_.d.first.data) + work_.tile.col + first_col_;
  const uint32_t ld_bytes_ = output_.d.first.row_stride * sizeof(Input);
  int rows_[kThreadRows];
};

}  // namespace groupmm::decode
