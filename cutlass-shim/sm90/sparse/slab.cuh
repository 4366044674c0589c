// The geometry of Hopper's block-sparse kernel.
//
// A tile has one block row and up to 256 columns. As in the dense kernel, columns lie on wgmma's M
// and rows on its N, so no block size is padded. Each consumer has two boxes of 64 columns.
#pragma once

#include "../../sparse_scheduler.cuh"
#include "../pipeline.cuh"

namespace groupmm::sm90::sparse {

constexpr int kHalves = GMM_RUN_COLS / (kConsumers * kBoxSize);
constexpr int kElementBytes = 2;

// Where a consumer's half begins among the tile's columns. A narrow tile still keeps both busy.
__device__ inline int first_col(int consumer, int half) {
  return (half * kConsumers + consumer) * kBoxSize;
}

// `extent` places by 64 of depth in shared memory, which the copy engine moves in boxes. A box
// never spans two blocks, and its lines have the swizzle of their own length.
struct Slab {
  int extent, box_places, box_depth;
  bool along_depth;

  __host__ __device__ int line_length() const { return along_depth ? box_depth : box_places; }
  __host__ __device__ int box_lines() const { return along_depth ? box_places : box_depth; }
  __device__ int line_bytes() const { return line_length() * kElementBytes; }
  __device__ int box_bytes() const { return box_places * box_depth * kElementBytes; }
  __device__ int boxes() const { return extent / box_places * (kBoxSize / box_depth); }

  // The corner of a box.
  __device__ int place_of(int box) const { return box % (extent / box_places) * box_places; }
  __device__ int depth_of(int box) const { return box / (extent / box_places) * box_depth; }

  // Before the swizzle.
  __device__ int offset(int place, int depth) const {
    const int along = along_depth ? depth : place, line = along_depth ? place : depth;
    const int lines = along_depth ? extent : kBoxSize, within = along & (line_length() - 1);
    return ((along - within) * lines + within) * kElementBytes + line * line_bytes();
  }

  __device__ int swizzled(int offset) const { return offset ^ (offset >> 3 & (line_bytes() - 16)); }

  __device__ uint64_t describe(const void* corner) const {
    return sm90::describe(corner, line_bytes());
  }
};

// What the copy engine needs of an operand.
struct Mapped {
  CUtensorMap map;
  bool is_row_major;
  bool has_groups, has_batches;  // one that all of them share has a single slice
};

struct Params {
  Mapped a, b, d;
  groupmm::sparse::TileScheduler source;
  Output output;
  bool d_is_mapped;  // otherwise `output.d` is written element by element

  __host__ __device__ bool samples() const { return source.tiles.sparsity.samples; }
};

// The boxes of each operand.
struct Slabs {
  int block;
  bool samples;

  __host__ __device__ int piece() const { return block < kBoxSize ? block : kBoxSize; }
  __host__ __device__ int box_cols() const { return samples ? piece() : kBoxSize; }
  __host__ __device__ int box_depth() const { return samples ? kBoxSize : piece(); }

  __host__ __device__ Slab a(bool is_row_major) const {
    return {block, piece(), box_depth(), is_row_major};
  }
  __host__ __device__ Slab b(bool is_row_major) const {
    return {GMM_RUN_COLS, box_cols(), box_depth(), !is_row_major};
  }
  // One half of a consumer's result, whose columns take the place of the depth.
  __host__ __device__ Slab d(bool is_row_major) const {
    return {block, piece(), box_cols(), is_row_major};
  }
};

// A box's coordinates in its operand's map.
struct Corner {
  int inner, outer, group, batch;

  __device__ Corner(const Mapped& operand, int row, int col, int group, int batch)
      : inner(operand.is_row_major ? col : row),
        outer(operand.is_row_major ? row : col),
        group(operand.has_groups ? group : 0),
        batch(operand.has_batches ? batch : 0) {}
};

template <int kBlock>
struct Shared {
  struct alignas(1024) Rows {
    char bytes[kBlock * kLineBytes];
  };
  struct Stage {
    Box b[kConsumers * kHalves];
    Rows a;
  };
  static constexpr int kStages = ((226 << 10) - kConsumers * sizeof(Rows)) / sizeof(Stage);

  Stage stages[kStages];
  Rows outgoing[kConsumers];
  Tile tiles[kTileSlots];
  FullBarrier full[kStages];
  EmptyBarrier empty[kStages];
  EmptyBarrier tile_wanted, tile_posted[kTileSlots], tile_taken[kTileSlots];
};

}  // namespace groupmm::sm90::sparse
