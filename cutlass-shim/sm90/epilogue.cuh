// The epilogue of one consumer warpgroup: scales, adds the bias, rounds once and stores.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "mma.cuh"
#include "params.cuh"

namespace groupmm::sm90 {

template <class Input>
class Epilogue {
 public:
  __device__ Epilogue(const Params& params, Shared& shared, int consumer)
      : params_(params), shared_(shared), consumer_(consumer) {}

  // Where this warpgroup's columns begin in a tile.
  __device__ int first_col() const { return block_col() + consumer_ * kBoxSize; }

  // Called before the MMA loop, which then hides these reads.
  __device__ __forceinline__ void prepare(const Tile& tile) {
    const Output& output = params_.output;
    scale_ = output.scale(tile);
    for (int c = 0; c < 2; ++c) bias_[c] = output.bias_at<Input>(tile, first_col() + my_col(c));
    if (!params_.d_is_mapped || !leads()) return;
    d_.move_to(params_.d, tile, tile.row + tile.rows);
    d_.inner += tile.col + first_col();
    d_.outer += tile.row;
  }

  __device__ __forceinline__ void store(const Tile& tile, const Sums& sums) {
    if (!params_.d_is_mapped) {
      store_elements(tile, sums);
    } else if (params_.output.is_f32) {
      store_f32(uniform(tile.rows), sums);
    } else if (params_.output.accumulate) {
      store_16_bit<true>(uniform(tile.rows), sums);
    } else {
      store_16_bit<false>(uniform(tile.rows), sums);
    }
  }

  // Shared memory must outlive the copy engine's reads of it.
  __device__ void finish() { cute::tma_store_wait<0>(); }

 private:
  using Pair = cutlass::Array<Input, 2>;
  using FloatPair = cutlass::Array<float, 2>;

  __device__ static bool leads() { return threadIdx.x % kWarpgroupSize == 0; }
  __device__ static int warp() { return threadIdx.x % kWarpgroupSize / kWarpSize; }
  __device__ static int my_col(int c) { return 16 * warp() + lane() / 4 + 8 * c; }
  __device__ static int my_row(int index) { return index / 4 * 8 + lane() % 4 * 2 + index % 2; }

  __device__ float value(const Sums& sums, int index) const {
    return fmaf(scale_, sums.values[index], bias_[index / 2 % 2]);
  }

  __device__ void sync() const { cutlass::arch::NamedBarrier::sync(kWarpgroupSize, consumer_); }

  // Two buffers alternate: `fill` writes one while the copy engine still reads the other.
  template <class Fill, class Send>
  __device__ __forceinline__ void through_shared(Fill fill, Send send) {
    Box& buffer = shared_.outgoing[consumer_][side_];
    side_ ^= 1;
    if (leads()) cute::tma_store_wait<1>();
    sync();
    fill(buffer);
    cute::tma_store_fence();
    sync();
    if (leads()) {
      send(buffer);
      cute::tma_store_arrive();
    }
  }

  // A sum with the old output must be formed in f32, so the old box is loaded.
  __device__ void load_old(int row, Box& buffer) {
    FullBarrier& barrier = shared_.old_output[consumer_];
    if (leads()) {
      barrier.arrive_and_expect_tx(kBoxBytes);
      cute::SM90_TMA_LOAD_4D::copy(d_.map, reinterpret_cast<uint64_t*>(&barrier),
                                   uint64_t(cute::TMA::CacheHintSm90::EVICT_NORMAL), &buffer,
                                   d_.inner, d_.outer + row, d_.wrap, d_.slice);
    }
    barrier.wait(old_phase_);
    old_phase_ ^= 1;
  }

  // Sixteen rows from `first` on, turned the right way round by a transposing matrix store.
  template <bool kAccumulate>
  __device__ __forceinline__ void write_16_rows(const Sums& sums, int first, Box& buffer) const {
    auto& place = buffer.at<cute::uint128_t>(first % kBoxSize + lane() / 16 * 8 + lane() % 8,
                                             32 * warp() + lane() / 8 % 2 * 16);
    uint32_t words[4];
    if (kAccumulate) cute::SM75_U16x8_LDSM_T::copy(place, words[0], words[1], words[2], words[3]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Pair& pair = reinterpret_cast<Pair&>(words[i]);
      FloatPair result;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        result[r] = value(sums, first / 2 + 2 * i + r);
        if (kAccumulate) result[r] += float(Input(pair[r]));
      }
      pair = cutlass::NumericArrayConverter<Input, float, 2>::convert(result);
    }
    cute::SM90_U16x8_STSM_T::copy(words[0], words[1], words[2], words[3], place);
  }

  template <bool kAccumulate>
  __device__ __forceinline__ void store_16_bit(int rows, const Sums& sums) {
#pragma unroll
    for (int row = 0; row < kMaxRows; row += kBoxSize) {
      if (row >= rows) break;
      const auto fill = [&](Box& buffer) {
        if (kAccumulate) load_old(row, buffer);
#pragma unroll
        for (int i = 0; i < kBoxSize; i += 16) write_16_rows<kAccumulate>(sums, row + i, buffer);
      };
      through_shared(fill, [&](Box& buffer) {
        cute::SM90_TMA_STORE_4D::copy(d_.map, &buffer, d_.inner, d_.outer + row, d_.wrap, d_.slice);
      });
    }
  }

  // A buffer holds 32 rows as two boxes of 32 columns. To accumulate, the copy engine adds them
  // to memory, so the old values never come here; each element still gets exactly one addition.
  __device__ __forceinline__ void store_f32(int rows, const Sums& sums) {
    constexpr int kSide = kLineBytes / sizeof(float);
#pragma unroll
    for (int row = 0; row < kMaxRows; row += kSide) {
      if (row >= rows) break;
      const auto fill = [&](Box& buffer) {
#pragma unroll
        for (int i = 0; i < kSide / 2; ++i) {
          const int col = my_col(i / 2 % 2);
          buffer.at<float>(col / kSide * kSide + my_row(i), col % kSide * sizeof(float)) =
              value(sums, row / 2 + i);
        }
      };
      through_shared(fill, [&](Box& buffer) {
#pragma unroll
        for (int col = 0; col < kBoxSize; col += kSide) {
          const void* from = buffer.bytes + col * kLineBytes;
          const int inner = d_.inner + col, outer = d_.outer + row;
          if (params_.output.accumulate) {
            cute::SM90_TMA_REDUCE_ADD_4D::copy(d_.map, from, inner, outer, d_.wrap, d_.slice);
          } else {
            cute::SM90_TMA_STORE_4D::copy(d_.map, from, inner, outer, d_.wrap, d_.slice);
          }
        }
      });
    }
  }

  // For an output that no tensor map can describe.
  __device__ __forceinline__ void store_elements(const Tile& tile, const Sums& sums) const {
    const Output& output = params_.output;
    const int first_row = params_.tiles.ragged_depth ? 0 : tile.lead - tile.row;
    output.visit<Input>(tile, [&](auto corner) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const int col = first_col() + my_col(c);
        if (col >= tile.cols) break;
        auto d = corner.from(my_row(0), col);
#pragma unroll
        for (int i = 2 * c; i < Sums::kCount; i += 4, d = d.from(8, 0)) {
#pragma unroll
          for (int r = 0; r < 2; ++r) {
            const int row = my_row(i + r);
            if (row >= first_row && row < tile.rows) output.put(d(r, 0), value(sums, i + r));
          }
        }
      }
    });
  }

  const Params& params_;
  Shared& shared_;
  const int consumer_;
  int side_ = 0, old_phase_ = 0;
  float scale_, bias_[2];
  Cursor d_;  // the leader's
};

}  // namespace groupmm::sm90
