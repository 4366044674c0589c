// The multistage mainloop. In an N-loop its loads run ahead from one tile into the next.
#pragma once

#include "cluster.cuh"
#include "copies.cuh"
#include "mma.cuh"
#include "small_m/work.cuh"
#include "stage.cuh"

namespace groupmm::decode {

// The whole CTA calls each method.
template <class Config, bool kKMajor>
class Mainloop {
  using Input = typename Config::Input;
  using Warps = WarpLayout<Config>;
  using Accumulators = typename Warps::Accumulators;
  using Work = small_m::Work<Input>;
  using TileA = typename Stage<Config, kKMajor>::A;
  using TileB = typename Stage<Config, kKMajor>::B;
  static constexpr int kStageBytes = Stage<Config, kKMajor>::kBytes;
  static constexpr int kStrideK = Config::kSplits * Config::kBlockK;

 public:
  static constexpr bool kPermutesN = Config::kIsNLoop && kKMajor;

  // With split-K, a cluster's CTAs take the k-blocks in turn.
  __device__ __forceinline__ Mainloop(const Warps& warps, char* stages, const gmm_matrix& a,
                                      const Work& work)
      : rows_(work.rows),
        stages_(cute::cast_smem_ptr_to_uint(stages)),
        k_(work.tile.k),
        first_k_(Cluster<Config::kSplits>::rank() * Config::kBlockK),
        cols_(first_k_ < k_ ? work.computed_n : 0),
        is_aligned_(is_aligned(work)),
        kept_from_(first_col_with_kept_rows(k_)),
        copy_b_(warps.thread, kKMajor ? work.weights.transposed() : work.weights,
                work.reads_weights_alone),
        copy_a_(warps.thread, a, work.rows),
        mma_(warps, stages_, work.rows.count) {}

  // The prologue, which starts the first loads.
  __device__ __forceinline__ void start() {
#pragma unroll 1
    for (int i = 1; i < Config::kStages; ++i) load();
  }

  // Tiles come in order, and `col` is where this one begins.
  __device__ __forceinline__ void multiply(int col, Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < sizeof acc / sizeof(float); ++i) (&acc[0][0][0][0])[i] = 0;
    if (col >= cols_) return;
#pragma unroll 1
    for (int k = first_k_; k < k_; k += kStrideK) {
      cutlass::arch::cp_async_wait<Config::kStages - 2>();
      // The stage after the free one is the oldest.
      mma_.multiply(after(free_), [&] { load(); }, acc);
    }
  }

 private:
  __device__ static int after(int stage) {
    return stage == Config::kStagesBytes - kStageBytes ? 0 : stage + kStageBytes;
  }

  // A position in B, in the coordinates of its shared-memory tile.
  struct Coord {
    int strided, contiguous;
  };
  __device__ static Coord coord(int col, int k) { return kKMajor ? Coord{col, k} : Coord{k, col}; }

  __device__ static bool is_aligned(const Work& work) {
    const unsigned address = uintptr_t(work.weights.data) / sizeof(Input);
    const int width = kKMajor ? 0 : work.computed_n;
    return (address | work.tile.k | width) % TileA::kVector == 0;
  }

  // If the stages hold a whole number of tiles, each stage needs the same k-block of A every time
  // round the ring. So from this column on, A is not loaded again.
  __device__ static int first_col_with_kept_rows(int k) {
    int col = INT32_MAX;
#pragma unroll
    for (int k_blocks = 1; k_blocks <= Config::kStages; ++k_blocks) {
      const bool fits =
          Config::kStages % k_blocks == 0 && ceil_div<unsigned>(k, Config::kBlockK) == k_blocks;
      if (fits) col = Config::kStages / k_blocks * Config::kBlockN;
    }
    return col;
  }

  __device__ __forceinline__ void load_k_block(uint32_t stage) const {
    const uint32_t weights = stage + TileA::kBytes;
    const int k_left = k_ - next_k_;
    const Coord from = coord(next_col_, next_k_), left = coord(cols_ - next_col_, k_left);
    if (is_aligned_) {
      copy_b_.load(weights, from.strided, from.contiguous, left.strided, left.contiguous);
      if (!Config::kIsNLoop || next_col_ < kept_from_) copy_a_.load(stage, next_k_, k_left);
    } else {
      copy_b_.load_unaligned(weights, from.strided, from.contiguous, left.strided, left.contiguous);
      copy_a_.load_unaligned(stage, next_k_, k_left, rows_);
    }
  }

  __device__ __forceinline__ void load() {
    if (next_col_ < cols_) {
      load_k_block(stages_ + free_);
      next_k_ += kStrideK;
      if (next_k_ >= k_) {
        next_k_ = first_k_;
        next_col_ = Config::kIsNLoop ? next_col_ + Config::kBlockN : cols_;
      }
    }
    cutlass::arch::cp_async_fence();
    free_ = after(free_);
  }

  const small_m::Rows rows_;
  const uint32_t stages_;
  const int k_, first_k_, cols_;
  const bool is_aligned_;
  const int kept_from_;
  const CopyB<TileB, Config::kThreads, kPermutesN> copy_b_;
  const CopyA<TileA, Config::kThreads> copy_a_;
  const KBlockMma<Config, kKMajor> mma_;
  int next_col_ = 0, next_k_ = first_k_, free_ = 0;
};

}  // namespace groupmm::decode
