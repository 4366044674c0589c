// The epilogue of one consumer warpgroup, which stores its two halves of a tile one by one.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "smem_tile.cuh"

namespace groupmm::sm90::sparse {

// In the layout of the dense kernel's `Accumulators`.
template <int kBlock>
using HalfAccumulators = float[kBlock / 2];

template <class Input, int kBlock>
class Epilogue {
 public:
  __device__ Epilogue(const Params& params, SharedStorage<kBlock>& shared, int consumer)
      : params_(params),
        staging_(shared.staging[consumer].bytes),
        consumer_(consumer),
        smem_tile_(SmemTiles{kBlock, params.is_output_sparse()}.d(params.d.is_row_major)) {}

  // Called before the mainloop, which hides these loads. Each lane of the first warp stores one
  // box.
  __device__ __forceinline__ void prepare(const Tile& tile) {
    if (!is_first_warp_ || !params_.is_output_sparse() || lane() >= smem_tile_.boxes()) return;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int col = first_col(consumer_, half) + smem_tile_.k_of(lane());
      if (col < tile.n) blocks_[half] = params_.scheduler.tiles.entry(tile, tile.col + col).block;
    }
  }

  __device__ __forceinline__ void store(const Tile& tile,
                                        const HalfAccumulators<kBlock> (&acc)[kHalves]) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if (first_col(consumer_, half) >= uniform(tile.n)) break;
      if (params_.d_uses_tma) {
        write(acc[half]);
        store_boxes(tile, half);
      } else {
        store_elements(tile, half, acc[half]);
      }
    }
  }

  // Shared memory must outlive TMA's reads of it.
  __device__ void finish() const { cute::tma_store_wait<0>(); }

 private:
  __device__ void sync() const { cutlass::arch::NamedBarrier::sync(kWarpgroupSize, consumer_); }

  // Each stmatrix takes 16 rows of this warp's 16 columns. A lane gives it the address of eight
  // elements: of a row if it transposes, and otherwise of a column.
  __device__ __forceinline__ void write(const HalfAccumulators<kBlock>& acc) const {
    const int row = lane() / 16 * 8, col = 16 * warp_in_group() + lane() / 8 % 2 * 8;
    const int within = lane() % 8;
    if (is_first_warp_) cute::tma_store_wait<0>();
    sync();
#pragma unroll
    for (int first = 0; first < kBlock; first += 16) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = downcast_pair<Input>(acc[first / 2 + 2 * i], acc[first / 2 + 2 * i + 1]);
      }
      if (smem_tile_.is_k_major) {
        cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                      vector_at(first + row + within, col));
      } else {
        cute::SM90_U32x4_STSM_N::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                      vector_at(first + row, col + within));
      }
    }
    cute::tma_store_fence();
    sync();
  }

  __device__ cute::uint128_t& vector_at(int row, int col) const {
    return *reinterpret_cast<cute::uint128_t*>(staging_ +
                                               smem_tile_.swizzled(smem_tile_.offset(row, col)));
  }

  __device__ __forceinline__ void store_boxes(const Tile& tile, int half) const {
    if (!is_first_warp_) return;
    const int row = smem_tile_.mn_of(lane()), in_half = smem_tile_.k_of(lane());
    const int col = first_col(consumer_, half) + in_half;
    if (lane() < smem_tile_.boxes() && col < tile.n) {
      const BoxCoord at =
          params_.is_output_sparse()
              ? BoxCoord(params_.d, row, (tile.col + col) % kBlock, blocks_[half], tile.start)
              : BoxCoord(params_.d, tile.row + row, tile.col + col, tile.group, tile.start);
      cute::SM90_TMA_STORE_4D::copy(&params_.d.map, staging_ + smem_tile_.offset(row, in_half),
                                    at.inner, at.outer, at.group, at.batch);
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

  // For a D that is f32, is accumulated into, or has no tensor map.
  __device__ __forceinline__ void store_elements(const Tile& tile, int half,
                                                 const HalfAccumulators<kBlock>& acc) const {
    const int first = first_col(consumer_, half) + thread_col(0);
    params_.output.template visit<Input>(
        params_.scheduler.tiles.for_output(tile, first), [&](auto d) {
          d = d.from(thread_row(0), first);
#pragma unroll
          for (int i = 0; i < kBlock / 2; i += 4, d = d.from(8, 0)) {
#pragma unroll
            for (int j = 0; j < 4; ++j) {
              if (first + j / 2 * 8 < tile.n) params_.output.put(d(j % 2, j / 2 * 8), acc[i + j]);
            }
          }
        });
  }

  const Params& params_;
  char* const staging_;
  const int consumer_;
  const SmemTile smem_tile_;
  const bool is_first_warp_ = uniform(warp_in_group()) == 0;
  int blocks_[kHalves] = {};
};

}  // namespace groupmm::sm90::sparse
