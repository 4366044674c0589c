// The epilogue of one consumer warpgroup, which stores its two halves of a tile one by one.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "slab.cuh"

namespace groupmm::sm90::sparse {

// In the layout of the dense kernel's `Sums`.
template <int kBlock>
using HalfSums = float[kBlock / 2];

template <class Input, int kBlock>
class Epilogue {
 public:
  __device__ Epilogue(const Params& params, Shared<kBlock>& shared, int consumer)
      : params_(params),
        outgoing_(shared.outgoing[consumer].bytes),
        consumer_(consumer),
        slab_(Slabs{kBlock, params.samples()}.d(params.d.is_row_major)) {}

  // Called before the MMA loop, which then hides these reads. A lane of the first warp sends a box.
  __device__ __forceinline__ void prepare(const Tile& tile) {
    if (!sends_ || !params_.samples() || lane() >= slab_.boxes()) return;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int col = first_col(consumer_, half) + slab_.depth_of(lane());
      if (col < tile.n) blocks_[half] = params_.source.tiles.entry(tile, tile.col + col).block;
    }
  }

  __device__ __forceinline__ void store(const Tile& tile, const HalfSums<kBlock> (&sums)[kHalves]) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if (first_col(consumer_, half) >= uniform(tile.n)) break;
      if (params_.d_is_mapped) {
        write(sums[half]);
        send(tile, half);
      } else {
        store_elements(tile, half, sums[half]);
      }
    }
  }

  // Shared memory must outlive the copy engine's reads of it.
  __device__ void finish() const { cute::tma_store_wait<0>(); }

 private:
  __device__ void sync() const { cutlass::arch::NamedBarrier::sync(kWarpgroupSize, consumer_); }

  // Each matrix store takes 16 rows of this warp's 16 columns, and a lane gives it eight elements'
  // address: those of a row if it transposes, and otherwise of a column.
  __device__ __forceinline__ void write(const HalfSums<kBlock>& sums) const {
    const int row = lane() / 16 * 8, col = 16 * warp_in_group() + lane() / 8 % 2 * 8;
    const int line = lane() % 8;
    if (sends_) cute::tma_store_wait<0>();
    sync();
#pragma unroll
    for (int first = 0; first < kBlock; first += 16) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = downcast_pair<Input>(sums[first / 2 + 2 * i], sums[first / 2 + 2 * i + 1]);
      }
      if (slab_.along_depth) {
        cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                      chunk(first + row + line, col));
      } else {
        cute::SM90_U32x4_STSM_N::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                      chunk(first + row, col + line));
      }
    }
    cute::tma_store_fence();
    sync();
  }

  __device__ cute::uint128_t& chunk(int row, int col) const {
    return *reinterpret_cast<cute::uint128_t*>(outgoing_ + slab_.swizzled(slab_.offset(row, col)));
  }

  __device__ __forceinline__ void send(const Tile& tile, int half) const {
    if (!sends_) return;
    const int row = slab_.place_of(lane()), in_half = slab_.depth_of(lane());
    const int col = first_col(consumer_, half) + in_half;
    if (lane() < slab_.boxes() && col < tile.n) {
      const Corner at =
          params_.samples()
              ? Corner(params_.d, row, (tile.col + col) % kBlock, blocks_[half], tile.start)
              : Corner(params_.d, tile.row + row, tile.col + col, tile.group, tile.start);
      cute::SM90_TMA_STORE_4D::copy(&params_.d.map, outgoing_ + slab_.offset(row, in_half),
                                    at.inner, at.outer, at.group, at.batch);
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

  // For f32, for accumulating, and for an output that no tensor map can describe.
  __device__ __forceinline__ void store_elements(const Tile& tile, int half,
                                                 const HalfSums<kBlock>& sums) const {
    const int first = first_col(consumer_, half) + my_col(0);
    params_.output.template visit<Input>(params_.source.tiles.for_output(tile, first), [&](auto d) {
      d = d.from(my_row(0), first);
#pragma unroll
      for (int i = 0; i < kBlock / 2; i += 4, d = d.from(8, 0)) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          if (first + j / 2 * 8 < tile.n) params_.output.put(d(j % 2, j / 2 * 8), sums[i + j]);
        }
      }
    });
  }

  const Params& params_;
  char* const outgoing_;
  const int consumer_;
  const Slab slab_;
  const bool sends_ = uniform(warp_in_group()) == 0;
  int blocks_[kHalves] = {};
};

}  // namespace groupmm::sm90::sparse
