// The epilogue in which the consumers store D themselves: if it is f32, is accumulated into, or has
// no tensor map.
#pragma once

#include "downcast.cuh"
#include "params.cuh"

namespace groupmm::sm90 {

template <class Input, Gather kGather>
class Epilogue {
 public:
  __device__ Epilogue(const Params& params, SharedStorage& shared, int consumer)
      : params_(params), shared_(shared), consumer_(consumer), alpha_bias_(params, consumer) {}

  __device__ __forceinline__ void prepare(const Tile& tile) { alpha_bias_.read(tile); }

  // No work is deferred to the next tile's mainloop.
  __device__ void advance() const {}
  __device__ void drain() const {}

  template <int kCount>
  __device__ __forceinline__ void take(const Tile&, const float (&acc)[kCount]) {
    alpha_bias_.apply(acc, acc_.values);
    // Left undefined, the other registers would stay live through every mainloop.
#pragma unroll
    for (int i = kCount; i < Accumulators::kCount; ++i) acc_.values[i] = 0;
    if constexpr (kSplitsRows<kGather> && kCount < Accumulators::kCount) {
#pragma unroll
      for (int i = 0; i < kCount / 2; ++i)
        acc_.values[kHalfRows / 2 + i] = acc_.values[kCount / 2 + i];
    }
  }

  __device__ __forceinline__ void store(const Tile& tile) {
    if constexpr (kSplitsRows<kGather>) {
#pragma unroll
      for (int half = 0; half < kMaxRows; half += kHalfRows) {
        const int col = half + consumer_ * kBoxSize;
        if (col < tile.n) store_cols(tile, col, acc_.values + half / 2);
      }
    } else {
      store_cols(tile, first_col(consumer_), acc_.values);
    }
    __syncwarp();  // Without it, ptxas uses no uniform registers in the mainloop.
  }

  // Shared memory must outlive TMA's reads of it.
  __device__ void finish() const { cute::tma_store_wait<0>(); }

 private:
  static constexpr int kRows = kSplitsRows<kGather> ? kHalfRows : kMaxRows;

  // A kernel that gathers takes only a D that has a tensor map.
  __device__ __forceinline__ void store_cols(const Tile& tile, int col, const float* acc) {
    d_.move_to(params_.d, tile, tile.row + tile.m);
    d_.inner += tile.col + col;
    d_.outer += tile.row;
    if (kGather == Gather::kNone && !params_.d_uses_tma) {
      store_elements(tile, acc_);
    } else if (params_.output.is_f32) {
      store_f32(tile.m, acc);
    } else {
      accumulate_16_bit(tile.m, acc);
    }
  }

  __device__ bool is_elected() const { return in_first_warp_ && cute::elect_one_sync(); }

  __device__ void sync() const { cutlass::arch::NamedBarrier::sync(kWarpgroupSize, consumer_); }

  // Double buffering: `fill` writes one buffer while TMA still reads the other.
  template <class Fill, class Issue>
  __device__ __forceinline__ void through_shared(Fill fill, Issue issue) {
    Box& buffer = shared_.staging[consumer_][side_];
    side_ ^= 1;
    if (is_elected()) cute::tma_store_wait<1>();
    sync();
    fill(buffer);
    cute::tma_store_fence();
    sync();
    if (is_elected()) {
      issue(buffer);
      cute::tma_store_arrive();
    }
  }

  // The addition to the old D must be done in f32, so its box is loaded first.
  __device__ void load_old(int row, Box& buffer) {
    TransactionBarrier& barrier = shared_.source_full[consumer_];
    if (is_elected()) {
      barrier.arrive_and_expect_tx(kBoxBytes);
      cute::SM90_TMA_LOAD_4D::copy(d_.map, reinterpret_cast<uint64_t*>(&barrier),
                                   uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), &buffer,
                                   d_.inner, d_.outer + row, d_.coord2, d_.batch);
    }
    barrier.wait(old_phase_);
    old_phase_ ^= 1;
  }

  __device__ void store_box(Box& buffer, int row) const {
    cute::SM90_TMA_STORE_4D::copy(d_.map, &buffer, d_.inner, d_.outer + row, d_.coord2, d_.batch);
  }

  __device__ __forceinline__ void accumulate_16_bit(int rows, const float* acc) {
#pragma unroll
    for (int row = 0; row < kRows; row += kBoxSize) {
      if (row >= rows) break;
      const auto fill = [&](Box& buffer) {
        load_old(row, buffer);
#pragma unroll
        for (int i = 0; i < kBoxSize; i += 16) {
          SixteenRows<Input> part;
          part.read(i, buffer);
          part.template downcast_from<true>(acc, row + i);
          part.write(i, buffer);
        }
      };
      through_shared(fill, [&](Box& buffer) { store_box(buffer, row); });
    }
  }

  // A buffer holds 32 rows as two boxes of 32 columns. Accumulating uses TMA's reduce-add, so the
  // old D is never loaded; each element still gets exactly one addition.
  __device__ __forceinline__ void store_f32(int rows, const float* acc) {
    constexpr int kSide = kSwizzleBytes / sizeof(float);
#pragma unroll
    for (int row = 0; row < kRows; row += kSide) {
      if (row >= rows) break;
      const auto fill = [&](Box& buffer) {
#pragma unroll
        for (int i = 0; i < kSide / 2; ++i) {
          const int col = thread_col(i / 2 % 2);
          buffer.at<float>(col / kSide * kSide + thread_row(i), col % kSide * sizeof(float)) =
              acc[row / 2 + i];
        }
      };
      through_shared(fill, [&](Box& buffer) {
#pragma unroll
        for (int col = 0; col < kBoxSize; col += kSide) {
          const void* from = buffer.bytes + col * kSwizzleBytes;
          const int inner = d_.inner + col, outer = d_.outer + row;
          if (params_.output.accumulate) {
            cute::SM90_TMA_REDUCE_ADD_4D::copy(d_.map, from, inner, outer, d_.coord2, d_.batch);
          } else {
            cute::SM90_TMA_STORE_4D::copy(d_.map, from, inner, outer, d_.coord2, d_.batch);
          }
        }
      });
    }
  }

  // For a D that no tensor map can describe.
  __device__ __forceinline__ void store_elements(const Tile& tile, const Accumulators& acc) const {
    const Output& output = params_.output;
    const int first_row = params_.tiles.groups.ragged_k ? 0 : tile.align_skip - tile.row;
    output.visit<Input>(tile, [&](auto corner) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const int col = first_col(consumer_) + thread_col(c);
        if (col >= tile.n) break;
        auto d = corner.from(thread_row(0), col);
#pragma unroll
        for (int i = 2 * c; i < Accumulators::kCount; i += 4, d = d.from(8, 0)) {
#pragma unroll
          for (int r = 0; r < 2; ++r) {
            const int row = thread_row(i + r);
            if (row >= first_row && row < tile.m) output.put(d(r, 0), acc.values[i + r]);
          }
        }
      }
    });
  }

  const Params& params_;
  SharedStorage& shared_;
  const int consumer_;
  const bool in_first_warp_ = uniform(warp_in_group()) == 0;
  int side_ = 0, old_phase_ = 0;
  AlphaBias<Input> alpha_bias_;
  Accumulators acc_;
  TmaCoord d_;
};

}  // namespace groupmm::sm90
