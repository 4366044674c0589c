// The fallback kernels' tile iterator, led through a sparse layout's blocks.
#pragma once

#include "tile_iterator.cuh"
#include "tiles.cuh"

namespace groupmm::sparse {

// A k-block is no longer than the smallest sparse block, so it lies within one.
constexpr int kGatherK = 16;

struct Operands {
  Operand a, b;

  static Operands of(const gmm_gemm& gemm) {
    return {batched(gemm.a, gemm.sparsity->a_batch_stride),
            batched(gemm.b, gemm.sparsity->b_batch_stride)};
  }
};

// It walks an operand as if the tile's blocks lay side by side, and shifts each to where it is.
template <class Input, int kRows, int kThreads>
class GatherIterator : public fallback::TileIterator<Input, kRows, kGatherK, kThreads> {
  using Base = fallback::TileIterator<Input, kRows, kGatherK, kThreads>;

 public:
  __device__ __forceinline__ static GatherIterator of_a(const Tiles& tiles, const Operand& a,
                                                        const Tile& tile) {
    const bool is_sparse = !tiles.sparsity.is_output_sparse;
    Tile corner = tile;
    if (is_sparse) corner.group = corner.row = 0;
    const Matrix<const Input> operand = a.of<const Input>(corner).from(corner.row, 0);
    GatherIterator iterator(operand, tile.m, tiles, tile);
    iterator.follows_blocks_ = true;
    iterator.jump_ = a.group_stride;
    return iterator;
  }

  __device__ __forceinline__ static GatherIterator of_b(const Tiles& tiles, const Operand& b,
                                                        const Tile& tile) {
    const Matrix<const Input> operand = b.of<const Input>(tile).transposed().from(tile.col, 0);
    GatherIterator iterator(operand, tile.n, tiles, tile);
    iterator.jump_ =
        tiles.block() * (tiles.sparsity.is_output_sparse ? operand.row_stride : operand.col_stride);
    if (!tiles.sparsity.is_output_sparse) return iterator;
#pragma unroll
    for (int i = 0; i < Base::kPerThread; ++i) {
      const int col = tile.col + min(iterator.row_of(i), tile.n - 1);
      iterator.moves_[i] = tiles.entry(tile, col).col - col / tiles.block();
    }
    return iterator;
  }

  __device__ __forceinline__ void load_global(int k_left) {
    int64_t shift = 0;
    if (entry_ && k_left > 0) {
      shift = (follows_blocks_ ? entry_->block : entry_->col) * jump_ - passed_;
      within_ += kGatherK;
    }
    Base::load_global(k_left, [&](int i) { return shift + moves_[i] * jump_; });
    if (within_ < block_) return;
    ++entry_;
    within_ = 0;
    passed_ += block_stride_;
  }

 private:
  __device__ GatherIterator(Matrix<const Input> operand, int rows, const Tiles& tiles,
                            const Tile& tile)
      : Base(operand, rows),
        entry_(tiles.sparsity.is_output_sparse ? nullptr
                                               : tiles.sparsity.rows.entries + tile.first_entry),
        block_(tiles.block()),
        block_stride_(block_ * operand.col_stride) {}

  const gmm_entry* entry_;  // of the next k-block, if blocks lie along K
  int block_, within_ = 0;
  int64_t block_stride_, passed_ = 0;  // along K
  bool follows_blocks_ = false;        // by their indices, or else by their block columns
  int64_t jump_;                       // from one of those to the next
  int moves_[Base::kPerThread] = {};   // by how many, if blocks lie along N
};

}  // namespace groupmm::sparse
