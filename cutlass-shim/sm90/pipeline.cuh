// What the warps of the Hopper kernel share: its geometry, shared memory and barriers.
//
// The kernel computes the transpose of its tile: columns of `d` lie on wgmma's fixed M and rows on
// its variable N, so a tile is only as tall as its group needs. The two blocks of a cluster take
// 128 columns each, 64 for each consumer warpgroup, and share the rows of `a` by multicast.
#pragma once

#ifdef __CUDA_ARCH__  // the host's pass would spend half a minute reading them
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#endif
#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/tensor.hpp>

#include "../kernels.cuh"
#include "tile.cuh"
#include "warp.cuh"

namespace groupmm::sm90 {

using cute::GMMA::Major;
using FullBarrier = cutlass::arch::ClusterTransactionBarrier;
using EmptyBarrier = cutlass::arch::ClusterBarrier;

constexpr int kClusterSize = Sm90Gemm<bf16>::kClusterSize;
constexpr int kWarpgroupSize = 128, kConsumers = 2;
constexpr int kConsumerWarps = kConsumers * kWarpgroupSize / kWarpSize;
constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;

// Everything moves in boxes of 64 x 64 16-bit elements, whose lines span the 128-byte swizzle.
constexpr int kBoxSize = 64, kLineBytes = 128, kBoxBytes = kBoxSize * kLineBytes;
constexpr int kMaxRows = 256, kRowBoxes = kMaxRows / kBoxSize;
constexpr int kBlockCols = kConsumers * kBoxSize;
constexpr int kMmaDepth = 16, kRowStep = 16;
constexpr int kStages = 4, kTileSlots = 2;

static_assert(kClusterSize * kBlockCols == Sm90Gemm<bf16>::kTileCols);
static_assert(kBoxSize == Sm90Gemm<bf16>::kTileDepth);

struct alignas(1024) Box {
  char bytes[kBoxBytes];

  // The swizzle permutes the 16-byte chunks of each line.
  template <class T>
  __device__ T& at(int line, int byte) {
    return *reinterpret_cast<T*>(bytes + line * kLineBytes + (byte ^ (line % 8 * 16)));
  }
};

struct Stage {
  Box a[kRowBoxes], b[kConsumers];
};

struct Shared {
  Stage stages[kStages];
  Box outgoing[kConsumers][2];
  Tile tiles[kTileSlots];
  FullBarrier full[kStages];
  FullBarrier untrimmed[kStages];  // stands before `full` when the trimmer runs
  EmptyBarrier empty[kStages];
  FullBarrier tile_posted[kTileSlots];
  FullBarrier tile_mapped[kTileSlots];  // stands after `tile_posted` when the map fetcher runs
  EmptyBarrier tile_taken[kTileSlots];  // only the first block's are used
  FullBarrier old_output[kConsumers];
};

static_assert(sizeof(Shared) <= 227 << 10, "the most that a Hopper block can have");

// A position in a circular buffer, with the parity that its barriers have on this lap.
template <int kSize>
struct Ring {
  int slot = 0, phase = 0;

  __device__ void advance() {
    if (++slot == kSize) {
      slot = 0;
      phase ^= 1;
    }
  }
};

using StageRing = Ring<kStages>;

// Tells the compiler that all lanes agree, so that it may use uniform registers and branches.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ inline int row_boxes(const Tile& tile) { return ceil_div(tile.rows, kBoxSize); }

// Where this block's columns begin in the tile.
__device__ inline int block_col() { return cute::block_rank_in_cluster() * kBlockCols; }

// How many of this block's boxes of `b` hold a column.
__device__ inline int col_boxes(const Tile& tile) {
  return ceil_div(min(max(tile.cols - block_col(), 0), kBlockCols), kBoxSize);
}

}  // namespace groupmm::sm90
