// The consumers' epilogue for a result that they store themselves: one in f32, one that is added
// to, or one that no tensor map can describe.
#pragma once

#include "params.cuh"
#include "rounding.cuh"

namespace groupmm::sm90 {

template <class Input>
class Epilogue {
 public:
  __device__ Epilogue(const Params& params, Shared& shared, int consumer)
      : params_(params), shared_(shared), consumer_(consumer), affine_(params, consumer) {}

  __device__ __forceinline__ void prepare(const Tile& tile) { affine_.read(tile); }

  // Nothing is left over from a tile.
  __device__ void advance() const {}
  __device__ void catch_up() const {}

  template <int kCount>
  __device__ __forceinline__ void take(const Tile&, const float (&sums)[kCount]) {
    affine_.apply(sums, sums_.values);
    // Left undefined, the rest would stay live through every MMA loop.
#pragma unroll
    for (int i = kCount; i < Sums::kCount; ++i) sums_.values[i] = 0;
  }

  __device__ __forceinline__ void store(const Tile& tile) {
    d_.move_to(params_.d, tile, tile.row + tile.m);
    d_.inner += tile.col + first_col(consumer_);
    d_.outer += tile.row;
    if (!params_.d_is_mapped) {
      store_elements(tile, sums_);
    } else if (params_.output.is_f32) {
      store_f32(tile.m, sums_);
    } else {
      add_16_bit(tile.m, sums_);
    }
    __syncwarp();  // without it, ptxas uses no uniform registers in the MMA loop
  }

  // Shared memory must outlive the copy engine's reads of it.
  __device__ void finish() const { cute::tma_store_wait<0>(); }

 private:
  __device__ bool leads() const { return in_first_warp_ && cute::elect_one_sync(); }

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

  __device__ void send_box(Box& buffer, int row) const {
    cute::SM90_TMA_STORE_4D::copy(d_.map, &buffer, d_.inner, d_.outer + row, d_.wrap, d_.slice);
  }

  __device__ __forceinline__ void add_16_bit(int rows, const Sums& sums) {
#pragma unroll
    for (int row = 0; row < kMaxRows; row += kBoxSize) {
      if (row >= rows) break;
      const auto fill = [&](Box& buffer) {
        load_old(row, buffer);
#pragma unroll
        for (int i = 0; i < kBoxSize; i += 16) {
          SixteenRows<Input> part;
          part.read(i, buffer);
          part.template round<true>(sums.values, row + i);
          part.write(i, buffer);
        }
      };
      through_shared(fill, [&](Box& buffer) { send_box(buffer, row); });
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
              sums.values[row / 2 + i];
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
    const int first_row = params_.tiles.groups.ragged_k ? 0 : tile.lead - tile.row;
    output.visit<Input>(tile, [&](auto corner) {
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const int col = first_col(consumer_) + my_col(c);
        if (col >= tile.n) break;
        auto d = corner.from(my_row(0), col);
#pragma unroll
        for (int i = 2 * c; i < Sums::kCount; i += 4, d = d.from(8, 0)) {
#pragma unroll
          for (int r = 0; r < 2; ++r) {
            const int row = my_row(i + r);
            if (row >= first_row && row < tile.m) output.put(d(r, 0), sums.values[i + r]);
          }
        }
      }
    });
  }

  const Params& params_;
  Shared& shared_;
  const int consumer_;
  const bool in_first_warp_ = uniform(warp_in_group()) == 0;
  int side_ = 0, old_phase_ = 0;
  Affine<Input> affine_;
  Sums sums_;
  Cursor d_;
};

}  // namespace groupmm::sm90
