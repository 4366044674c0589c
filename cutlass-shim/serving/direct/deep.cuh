// Tiles of 8 columns, as in a shrink, whose depth all the warps of a cluster share. Each sends its
// sums to the first block and is done, which is quicker than to meet at the cluster's barrier.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>

#include "../cluster.cuh"
#include "product.cuh"

namespace groupmm::serving::direct {

template <class Config>
class DeepTiles {
  using Input = typename Config::Input;
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  using Blocks = Cluster<Config::kSplits>;
  using Sums = float[2][2];
  static constexpr int kParts = Config::kWarps * Config::kSplits, kPairs = Config::kBlockN / 2;
  // A warp loads a line in slices, two of which are a cache line.
  static constexpr int kSlice = 4 * kChunk, kSlices = Config::kBlockK / Config::kWarps / kSlice;
  static_assert(Config::kBlockN == kChunk && Config::kBlockM * kPairs <= Config::kThreads &&
                kSlices % 2 == 0);
  static_assert(Config::kNeedsHopper, "only there can a warp send its sums");

  struct Shared {
    float2 parts[kParts][Config::kBlockM][kPairs];
    Barrier::ValueType all_sent;
  };

 public:
  // The whole cluster calls each method.
  __device__ DeepTiles() {
    if (threadIdx.x == 0) {
      Barrier::init(&shared().all_sent, kParts);
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
    cute::cluster_arrive_relaxed();
  }

  __device__ __forceinline__ void compute(const Product<Input>& product, MTile strip,
                                          unsigned across) const {
    const unsigned thread = thread_index(),
                   part = Blocks::rank() * Config::kWarps + thread / kWarpSize;
    const int line = thread % kWarpSize / kPairs, pair = thread % kPairs;
    const int first_row = strip.start + strip.index * Config::kBlockM,
              first_col = across * Config::kBlockN;
    const int rows = min(strip.rows - strip.index * Config::kBlockM, Config::kBlockM);
    const int depth = product.depth_of(strip.group, first_col);
    const Lines<const Input> weights = product.weights(strip.group, depth, true);

    Sums sums = {};
    int step = 0;
#pragma unroll 1
    do {
      const int at = step + part * 2 * kSlice + pair * kChunk, left = depth - at;
      Vec128<Input> col[kSlices] = {}, upper[kSlices] = {}, lower[kSlices] = {};
      load(weights.at(first_col + line, at), left, col);
      load(product.a.at(first_row + line, at), line < rows ? left : 0, upper);
      load(product.a.at(first_row + line + 8, at), line + 8 < rows ? left : 0, lower);
#pragma unroll
      for (int i = 0; i < 2 * kSlices; ++i) {
        multiply<Input>(upper[i / 2], lower[i / 2], col[i / 2], i % 2 * 2, sums);
      }
    } while ((step += Config::kBlockK * Config::kSplits) < depth);

    cute::cluster_wait();  // for the first block to be ready
    // Each warp announces its own bytes, so the count is right whatever rows the others have.
    Barrier::arrive_and_expect_tx(&shared().all_sent, rows * kPairs * sizeof(float2), 0,
                                  thread % kWarpSize == 0);
    if (line < rows) send(sums[0], shared().parts[part][line][pair]);
    if (line + 8 < rows) send(sums[1], shared().parts[part][line + 8][pair]);

    const int row = thread / kPairs;
    // With no rows, the first block still stays until the others have sent.
    if (Blocks::rank() > 0 || row >= max(rows, 1)) return;
    const float2 sum = receive(row, pair);
    const float scale = effective_alpha(product.alpha, depth);
    const auto result = rounded<Input, 2>({fmaf(scale, sum.x, 0), fmaf(scale, sum.y, 0)});
    if (first_col < product.n && row < rows)
      run_at<2>(*product.d.at(first_row + row, first_col + 2 * pair)) = result;
  }

  __device__ void make_ready_again() {
    phase_ ^= 1;
    Blocks::arrive();
  }

 private:
  __device__ static Shared& shared() {
    __shared__ Shared memory;
    return memory;
  }

  // The parts take cache lines in turn, so a depth that ends within a step is still shared evenly.
  __device__ __forceinline__ static void load(const Input* first, int length,
                                              Vec128<Input> (&to)[kSlices]) {
    first = small_m::opaque(first);
#pragma unroll
    for (int i = 0; i < kSlices; ++i) {
      const int offset = (i / 2 * 2 * kParts + i % 2) * kSlice;
      if (offset < length) small_m::load_global(first + offset, to[i].words);
    }
  }

  // To the first block's counterpart of `place`.
  __device__ __forceinline__ static void send(const float (&pair)[2], const float2& place) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::
            "r"(address_in_cta(0, &place)),
        "f"(pair[0]), "f"(pair[1]), "r"(address_in_cta(0, &shared().all_sent))
        : "memory");
  }

  // The order of the parts is fixed.
  __device__ __forceinline__ float2 receive(int row, int pair) const {
    Barrier::wait(&shared().all_sent, phase_);
    float2 halves[2] = {};
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const float2 term = shared().parts[i][row][pair];
      halves[i % 2] = {halves[i % 2].x + term.x, halves[i % 2].y + term.y};
    }
    return {halves[0].x + halves[1].x, halves[0].y + halves[1].y};
  }

  int phase_ = 0;
};

}  // namespace groupmm::serving::direct
