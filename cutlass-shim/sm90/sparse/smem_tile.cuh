// The geometry and shared memory of Hopper's block-sparse kernel.
//
// A tile has one block row and up to 256 columns. As in the dense kernel, A and B are swapped, so
// the rows lie on wgmma's N and no block size is padded. Each consumer has two halves of 64
// columns.
#pragma once

#include "../../sparse_scheduler.cuh"
#include "../pipeline.cuh"

namespace groupmm::sm90::sparse {

constexpr int kHalves = GMM_SPAN_COLS / (kConsumers * kBoxSize);
constexpr int kElementBytes = 2;

// Where a consumer's half begins among the tile's columns. A narrow tile still keeps both busy.
__device__ inline int first_col(int consumer, int half) {
  return (half * kConsumers + consumer) * kBoxSize;
}

// An operand's tile in shared memory: `extent` along M or N, by 64 along K. TMA moves it in boxes.
// A box never spans two sparse blocks, and its swizzle is as wide as its inner dimension.
struct SmemTile {
  int extent, box_mn, box_k;
  bool is_k_major;

  __host__ __device__ int box_inner() const { return is_k_major ? box_k : box_mn; }
  __host__ __device__ int box_outer() const { return is_k_major ? box_mn : box_k; }
  __device__ int swizzle_bytes() const { return box_inner() * kElementBytes; }
  __device__ int box_bytes() const { return box_mn * box_k * kElementBytes; }
  __device__ int boxes() const { return extent / box_mn * (kBoxSize / box_k); }

  // Where a box begins.
  __device__ int mn_of(int box) const { return box % (extent / box_mn) * box_mn; }
  __device__ int k_of(int box) const { return box / (extent / box_mn) * box_k; }

  // An element's byte offset, before the swizzle.
  __device__ int offset(int mn, int k) const {
    const int inner = is_k_major ? k : mn, outer = is_k_major ? mn : k;
    const int outer_size = is_k_major ? extent : kBoxSize, within = inner & (box_inner() - 1);
    return ((inner - within) * outer_size + within) * kElementBytes + outer * swizzle_bytes();
  }

  __device__ int swizzled(int offset) const {
    return offset ^ (offset >> 3 & (swizzle_bytes() - 16));
  }

  __device__ uint64_t smem_descriptor(const void* corner) const {
    return sm90::smem_descriptor(corner, swizzle_bytes());
  }
};

// What TMA needs of an operand.
struct Mapped {
  CUtensorMap map;
  bool is_row_major;
  bool has_groups, has_batches;  // false if all groups, or batches, share one matrix
};

struct Params {
  Mapped a, b, d;
  groupmm::sparse::TileScheduler scheduler;
  Output output;
  bool d_uses_tma;  // otherwise `output.d` is written element by element

  __host__ __device__ bool is_output_sparse() const {
    return scheduler.tiles.sparsity.is_output_sparse;
  }
};

// Each operand's tile, for one block size. The sparse operand is D, or else A.
struct SmemTiles {
  int block;
  bool is_output_sparse;

  __host__ __device__ int box_side() const { return block < kBoxSize ? block : kBoxSize; }
  __host__ __device__ int box_cols() const { return is_output_sparse ? box_side() : kBoxSize; }
  __host__ __device__ int box_k() const { return is_output_sparse ? kBoxSize : box_side(); }

  __host__ __device__ SmemTile a(bool is_row_major) const {
    return {block, box_side(), box_k(), is_row_major};
  }
  __host__ __device__ SmemTile b(bool is_row_major) const {
    return {GMM_SPAN_COLS, box_cols(), box_k(), !is_row_major};
  }
  // One half of a consumer's part of D, whose columns take the place of K.
  __host__ __device__ SmemTile d(bool is_row_major) const {
    return {block, box_side(), box_cols(), is_row_major};
  }
};

// A box's coordinates in its operand's tensor map.
struct BoxCoord {
  int inner, outer, group, batch;

  __device__ BoxCoord(const Mapped& operand, int row, int col, int group, int batch)
      : inner(operand.is_row_major ? col : row),
        outer(operand.is_row_major ? row : col),
        group(operand.has_groups ? group : 0),
        batch(operand.has_batches ? batch : 0) {}
};

template <int kBlock>
struct SharedStorage {
  struct alignas(1024) Rows {
    char bytes[kBlock * kSwizzleBytes];
  };
  struct Stage {
    Box b[kConsumers * kHalves];
    Rows a;
  };
  static constexpr int kStages = ((226 << 10) - kConsumers * sizeof(Rows)) / sizeof(Stage);

  Stage stages[kStages];
  Rows staging[kConsumers];
  Tile tiles[kTileStages];
  TransactionBarrier full[kStages];
  ArrivalBarrier empty[kStages];
  ArrivalBarrier tile_wanted, tile_full[kTileStages], tile_empty[kTileStages];
};

}  // namespace groupmm::sm90::sparse
