// The general kernels' loader, led through a layout's blocks.
#pragma once

#include "tile_iterator.cuh"
#include "tiles.cuh"

namespace groupmm::sparse {

// A step is no deeper than the smallest block, so it lies in one.
constexpr int kGatherK = 16;

struct Operands {
  Operand a, b;

  static Operands of(const gmm_launch& launch) {
    return {batched(launch.a, launch.sparsity->a_batch_stride),
            batched(launch.b, launch.sparsity->b_batch_stride)};
  }
};

// It walks a strip as if the tile's blocks lay side by side, and shifts each to where it is.
template <class Input, int kLines, int kThreads>
class GatherIterator : public fallback::TileIterator<Input, kLines, kGatherK, kThreads> {
  using Strip = fallback::TileIterator<Input, kLines, kGatherK, kThreads>;

 public:
  __device__ __forceinline__ static GatherIterator of_a(const Tiles& tiles, const Operand& a,
                                                        const Tile& tile) {
    const bool is_sparse = !tiles.sparsity.samples;
    Tile corner = tile;
    if (is_sparse) corner.group = corner.row = 0;
    const Matrix<const Input> strip = a.of<const Input>(corner).from(corner.row, 0);
    GatherIterator loader(strip, tile.m, tiles, tile);
    loader.follows_blocks_ = true;
    loader.jump_ = a.group_stride;
    return loader;
  }

  __device__ __forceinline__ static GatherIterator of_b(const Tiles& tiles, const Operand& b,
                                                        const Tile& tile) {
    const Matrix<const Input> strip = b.of<const Input>(tile).transposed().from(tile.col, 0);
    GatherIterator loader(strip, tile.n, tiles, tile);
    loader.jump_ = tiles.block() * (tiles.sparsity.samples ? strip.row_stride : strip.col_stride);
    if (!tiles.sparsity.samples) return loader;
#pragma unroll
    for (int i = 0; i < Strip::kPerThread; ++i) {
      const int col = tile.col + min(loader.line_of(i), tile.n - 1);
      loader.moves_[i] = tiles.entry(tile, col).place - col / tiles.block();
    }
    return loader;
  }

  __device__ __forceinline__ void fetch(int depth_left) {
    int64_t shift = 0;
    if (entry_ && depth_left > 0) {
      shift = (follows_blocks_ ? entry_->block : entry_->place) * jump_ - passed_;
      within_ += kGatherK;
    }
    Strip::fetch(depth_left, [&](int i) { return shift + moves_[i] * jump_; });
    if (within_ < block_) return;
    ++entry_;
    within_ = 0;
    passed_ += block_stride_;
  }

 private:
  __device__ GatherIterator(Matrix<const Input> strip, int lines, const Tiles& tiles,
                            const Tile& tile)
      : Strip(strip, lines),
        entry_(tiles.sparsity.samples ? nullptr : tiles.sparsity.lines.entries + tile.first_entry),
        block_(tiles.block()),
        block_stride_(block_ * strip.col_stride) {}

  const gmm_entry* entry_;  // of the next step, if blocks lie along the depth
  int block_, within_ = 0;
  int64_t block_stride_, passed_ = 0;  // along the strip
  bool follows_blocks_ = false;        // by their indices, or else by their places
  int64_t jump_;                       // from one of those to the next
  int moves_[Strip::kPerThread] = {};  // by how many, if blocks lie along the lines
};

}  // namespace groupmm::sparse
