// The epilogue of sliced-K and split-K. It adds the partial accumulators of the warps, and then of
// the cluster's CTAs, through shared memory and in a fixed order.
#pragma once

#include "cluster.cuh"
#include "small_m/work.cuh"
#include "stage.cuh"
#include "vectors.cuh"

namespace groupmm::decode {

template <class Config>
class SlicedKEpilogue {
  using Input = typename Config::Input;
  using Warps = WarpLayout<Config>;
  using Ctas = Cluster<Config::kSplits>;
  // A thread has four fixed columns and goes down the rows, which the cluster's CTAs take in turn.
  static constexpr int kVector = 4, kThreadsAcross = Config::kBlockN / kVector,
                       kThreadsDown = Config::kThreads / kThreadsAcross;
  static constexpr int kRowStride = kThreadsDown * Config::kSplits,
                       kTurns = ceil_div(Config::kBlockM, kRowStride);
  // This many rows load their partials together, so that the latencies overlap.
  static constexpr int kBatch = std::min(kTurns, ceil_div(12, std::max(2, Config::kSplits)));
  // The padding spreads a warp's eight rows over the banks.
  using Partials = float[Config::kWarpsK][Config::kBlockM][Config::kBlockN + 8];
  static_assert(sizeof(Partials) <= Config::kStagesBytes);

 public:
  // The tile's first loads hide this work.
  __device__ SlicedKEpilogue(const Warps& warps, const Output& output,
                             const small_m::Work<Input>& work, char* stages)
      : warps_(warps),
        output_(output),
        work_(work),
        partials_(*reinterpret_cast<Partials*>(stages)) {
    const gmm_matrix& d = output.d.first;
    first_ = static_cast<Input*>(d.data) + work.tile.col + col_;
    const unsigned alignment_bits = uintptr_t(first_) / sizeof(Input) | d.row_stride;
    is_plain_ = !output.is_f32 && !output.accumulate && output.biased_groups == 0 &&
                d.col_stride == 1 && alignment_bits % kVector == 0 &&
                col_ + kVector <= work.computed_n;
  }

  // The whole cluster calls it.
  __device__ __forceinline__ void store(const typename Warps::Accumulators& acc) const {
    __syncthreads();  // All warps have finished with the stages.
    share(acc);
    if constexpr (Config::kWarpsK > 1) {
      __syncthreads();
      add_warps();
    }
    // Without split-K, the thread that added the warps' partials also stores them.
    if constexpr (Config::kWarpsK == 1 || Config::kSplits > 1) Ctas::synchronize();
    if (is_plain_) {
      store_plain();
    } else if (col_ < work_.tile.n) {
      output_.is_f32 ? store_any<float>() : store_any<Input>();
    }
    // No CTA may exit, or load again, while another reads its partials.
    if constexpr (Config::kSplits > 1) Ctas::synchronize();
  }

  // For a CTA with no tile. The others of its cluster have none either, unless the caller changes
  // the offsets or ids while they are read. Even then they must not hang, or read a CTA that has
  // exited.
  __device__ static void sync_idle() {
    Ctas::synchronize();
    Ctas::synchronize();
  }

 private:
  __device__ __forceinline__ void share(const typename Warps::Accumulators& acc) const {
#pragma unroll
    for (int i = 0; i < 2 * Warps::kMmasM; ++i) {
      const int mma_m = i / 2, half = i % 2, row = warps_.row(mma_m, half);
#pragma unroll
      for (int mma_n = 0; mma_n < Warps::kMmasN; ++mma_n) {
        const float* pair = acc[mma_m][mma_n][half];
        reinterpret_cast<float2&>(partials_[warps_.k_slice][row][warps_.col(mma_n)]) = {pair[0],
                                                                                        pair[1]};
      }
    }
  }

  __device__ float4& mine(int k_slice, int row) const {
    return reinterpret_cast<float4&>(partials_[k_slice][row][col_]);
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

  // The total replaces the first warp's partial.
  __device__ __forceinline__ void add_warps() const {
#pragma unroll
    for (int turn = 0; turn < ceil_div(Config::kBlockM, kThreadsDown); ++turn) {
      const int row = warps_.thread / kThreadsAcross + turn * kThreadsDown;
      if (row >= rows_.count) continue;
      mine(0, row) = sum_of<Config::kWarpsK>([&](int k_slice) { return mine(k_slice, row); });
    }
  }

  __device__ __forceinline__ Values<kVector> add_ctas(int row) const {
    const float4 total =
        sum_of<Config::kSplits>([&](int rank) { return Ctas::of_cta(rank, mine(0, row)); });
    return {total.x, total.y, total.z, total.w};
  }

  __device__ __forceinline__ void store_plain() const {
#pragma unroll 1
    for (int first = first_row_; first < rows_.count; first += kBatch * kRowStride) {
      int rows[kBatch];
      rows_.at_every<kRowStride>(first, rows);
      Values<kVector> values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        values[i] = add_ctas(rows[i] < 0 ? first : first + i * kRowStride);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
#pragma unroll
        for (int j = 0; j < kVector; ++j) values[i][j] = fmaf(scale_, values[i][j], 0);
        if (rows[i] < 0) continue;
        vector_at<kVector>(first_[rows[i] * output_.d.first.row_stride]) =
            downcast_vector<Input>(values[i]);
      }
      if (kBatch == kTurns) break;
    }
  }

  template <class T>
  __device__ __forceinline__ void store_any() const {
    const int cols = work_.tile.n - col_, computed_n = work_.computed_n - col_;
    const gmm_matrix& whole = output_.d.first;
    const Matrix<T> d =
        Matrix<T>{static_cast<T*>(whole.data), whole.row_stride, whole.col_stride}.from(
            0, work_.tile.col + col_);
    const bool is_vector = cols >= kVector && d.col_stride == 1 &&
                           (uintptr_t(d.data) / sizeof(T) | d.row_stride) % kVector == 0;
    const Values<kVector> bias = bias_vector<Input, kVector>(output_, work_.tile, col_);
#pragma unroll 1
    for (int row = first_row_; row < rows_.count; row += kRowStride) {
      const Matrix<T> to = d.from(rows_.at(row), 0);
      const Values<kVector> values = scale_and_bias(add_ctas(row), computed_n, scale_, bias);
      if (is_vector) {
        Vector<T, kVector>& vector = vector_at<kVector>(*to.data);
        vector = downcast_vector<T>(output_.accumulate ? plus(values, vector) : values);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (i < cols) output_.put(to(0, i), values[i]);
      }
    }
  }

  const Warps warps_;
  const Output& output_;
  const small_m::Work<Input>& work_;
  Partials& partials_;
  const small_m::Rows rows_ = work_.rows;
  const float scale_ = work_.scale;
  const int first_row_ = warps_.thread / kThreadsAcross * Config::kSplits + Ctas::rank();
  const int col_ = warps_.thread % kThreadsAcross * kVector;
  Input* first_;
  bool is_plain_;
};

}  // namespace groupmm::decode
