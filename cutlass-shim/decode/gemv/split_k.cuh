// GEMV tiles of 8 columns, as in a LoRA shrink, with K split over all the warps of a cluster. Each
// sends its partial to the first CTA and is done, which is quicker than a cluster barrier.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "../cluster.cuh"
#include "operands.cuh"

namespace groupmm::decode::gemv {

template <class Config>
class SplitKTiles {
  using Input = typename Config::Input;
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  using Ctas = Cluster<Config::kSplits>;
  using Accumulators = float[2][2];
  static constexpr int kPartials = Config::kWarps * Config::kSplits, kPairs = Config::kBlockN / 2;
  // A warp loads 32 elements of a row or column at once. Two such loads cover a cache line.
  static constexpr int kLoadK = 4 * kVector, kLoads = Config::kBlockK / Config::kWarps / kLoadK;
  static_assert(Config::kBlockN == kVector && Config::kBlockM * kPairs <= Config::kThreads &&
                kLoads % 2 == 0);
  static_assert(Config::kNeedsHopper, "only there can a warp send its partial");

  struct SharedStorage {
    float2 partials[kPartials][Config::kBlockM][kPairs];
    Barrier::ValueType all_sent;
  };

 public:
  // The whole cluster calls each method.
  __device__ SplitKTiles() {
    if (threadIdx.x == 0) {
      Barrier::init(&shared().all_sent, kPartials);
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
    cute::cluster_arrive_relaxed();
  }

  __device__ __forceinline__ void compute(const Operands<Input>& operands, MTile m_tile,
                                          unsigned across) const {
    const unsigned thread = thread_index(),
                   split = Ctas::rank() * Config::kWarps + thread / kWarpSize;
    const int quad = thread % kWarpSize / kPairs, pair = thread % kPairs;
    const int first_row = m_tile.start + m_tile.index * Config::kBlockM,
              first_col = across * Config::kBlockN;
    const int rows = min(m_tile.rows - m_tile.index * Config::kBlockM, Config::kBlockM);
    const int k = operands.k_of(m_tile.group, first_col);
    const PitchLinear<const Input> weights = operands.weights(m_tile.group, k, true);

    Accumulators acc = {};
    int first_k = 0;
#pragma unroll 1
    do {
      const int at = first_k + split * 2 * kLoadK + pair * kVector, left = k - at;
      Vec128<Input> col[kLoads] = {}, upper[kLoads] = {}, lower[kLoads] = {};
      load(weights.at(first_col + quad, at), left, col);
      load(operands.a.at(first_row + quad, at), quad < rows ? left : 0, upper);
      load(operands.a.at(first_row + quad + 8, at), quad + 8 < rows ? left : 0, lower);
#pragma unroll
      for (int i = 0; i < 2 * kLoads; ++i) {
        multiply<Input>(upper[i / 2], lower[i / 2], col[i / 2], i % 2 * 2, acc);
      }
    } while ((first_k += Config::kBlockK * Config::kSplits) < k);

    cute::cluster_wait();  // The first CTA is then ready to receive.
    // Each warp announces its own bytes, so the count is right whatever rows the others have.
    Barrier::arrive_and_expect_tx(&shared().all_sent, rows * kPairs * sizeof(float2), 0,
                                  thread % kWarpSize == 0);
    if (quad < rows) send(acc[0], shared().partials[split][quad][pair]);
    if (quad + 8 < rows) send(acc[1], shared().partials[split][quad + 8][pair]);

    const int row = thread / kPairs;
    // With no rows, the first CTA still stays until the others have sent.
    if (Ctas::rank() > 0 || row >= max(rows, 1)) return;
    const float2 sum = receive(row, pair);
    const float scale = effective_alpha(operands.alpha, k);
    const auto result = downcast_vector<Input, 2>({fmaf(scale, sum.x, 0), fmaf(scale, sum.y, 0)});
    if (first_col < operands.n && row < rows)
      vector_at<2>(*operands.d.at(first_row + row, first_col + 2 * pair)) = result;
  }

  __device__ void prepare_next() {
    phase_ ^= 1;
    Ctas::arrive();
  }

 private:
  __device__ static SharedStorage& shared() {
    __shared__ SharedStorage memory;
    return memory;
  }

  // The warps take cache lines in turn, so a partial k-block is still shared evenly.
  __device__ __forceinline__ static void load(const Input* first, int length,
                                              Vec128<Input> (&to)[kLoads]) {
    first = small_m::opaque(first);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int offset = (i / 2 * 2 * kPartials + i % 2) * kLoadK;
      if (offset < length) small_m::load_global(first + offset, to[i].words);
    }
  }

  // Stores to the first CTA's copy of `to`.
  __device__ __forceinline__ static void send(const float (&pair)[2], const float2& to) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::
            "r"(address_in_cta(0, &to)),
        "f"(pair[0]), "f"(pair[1]), "r"(address_in_cta(0, &shared().all_sent))
        : "memory");
  }

  // The partials are added in a fixed order.
  __device__ __forceinline__ float2 receive(int row, int pair) const {
    Barrier::wait(&shared().all_sent, phase_);
    float2 halves[2] = {};
#pragma unroll
    for (int i = 0; i < kPartials; ++i) {
      const float2 term = shared().partials[i][row][pair];
      halves[i % 2] = {halves[i % 2].x + term.x, halves[i % 2].y + term.y};
    }
    return {halves[0].x + halves[1].x, halves[0].y + halves[1].y};
  }

  int phase_ = 0;
};

}  // namespace groupmm::decode::gemv
