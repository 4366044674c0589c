// What the warps of a Hopper kernel share: its geometry, shared memory and barriers.
//
// A 16-bit kernel computes the transpose of its tile: columns of `d` lie on wgmma's fixed M and
// rows on its variable N, so a tile is only as tall as its group needs. The two blocks of a cluster
// take 128 columns each, 64 for each consumer warpgroup, and share the rows of `a` by multicast.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/tensor.hpp>

#include "../kernels.cuh"
#include "tensor_map.cuh"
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

constexpr int kBoxBytes = kBoxSize * kLineBytes;
constexpr int kMaxRows = 256, kHalfRows = kMaxRows / 2, kRowBoxes = kMaxRows / kBoxSize;
constexpr int kBlockCols = kConsumers * kBoxSize;
constexpr int kMmaDepth = 16, kRowStep = 16;
constexpr int kStages = 4, kTileSlots = 2;

template <class Input>
constexpr int kStepDepthOf = kLineBytes / sizeof(Input);

static_assert(kClusterSize * kBlockCols == Sm90Gemm<bf16>::kBlockN);
static_assert(kBoxSize == Sm90Gemm<bf16>::kBlockK);

struct alignas(1024) Box {
  char bytes[kBoxBytes];

  // The swizzle permutes the 16-byte chunks of each line.
  __device__ static int offset(int line, int byte) {
    return line * kLineBytes + (byte ^ (line % 8 * 16));
  }

  template <class T>
  __device__ T& at(int line, int byte) {
    return *reinterpret_cast<T*>(bytes + offset(line, byte));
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
  FullBarrier tile_mapped[kTileSlots];  // stands after `tile_posted` when there are lists
  EmptyBarrier tile_taken[kTileSlots];  // only the first block's are used
  FullBarrier old_output[kConsumers];
  EmptyBarrier handed_over[kConsumers], handed_back[kConsumers];
};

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

__device__ inline int warp_in_group() { return threadIdx.x % kWarpgroupSize / kWarpSize; }

// Where this thread's sums lie, with columns on wgmma's M.
__device__ inline int my_col(int c) { return 16 * warp_in_group() + lane() / 4 + 8 * c; }
__device__ inline int my_row(int index) { return index / 4 * 8 + lane() % 4 * 2 + index % 2; }

// A wgmma descriptor for consecutive boxes, of either major.
__device__ inline uint64_t describe(const void* boxes, int line_bytes = kLineBytes) {
  using cute::GMMA::LayoutType;
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.start_address_ = cute::cast_smem_ptr_to_uint(boxes) >> 4;
  descriptor.bitfield.leading_byte_offset_ = kBoxSize * line_bytes >> 4;
  descriptor.bitfield.stride_byte_offset_ = 8 * line_bytes >> 4;
  descriptor.bitfield.layout_type_ = uint8_t(line_bytes == 32   ? LayoutType::B32
                                             : line_bytes == 64 ? LayoutType::B64
                                                                : LayoutType::B128);
  return descriptor;
}

// An address never carries out of a descriptor's low word, so the MMA loop is spared 64-bit sums.
__device__ inline uint64_t moved(uint64_t descriptor, uint32_t by_16_bytes) {
  return descriptor >> 32 << 32 | uint32_t(descriptor) + by_16_bytes;
}

// A consumer warp's place among the stages, which the loaders of `kBlocks` blocks write to.
template <class Memory, int kBlocks>
class StageReaderOf {
 public:
  __device__ explicit StageReaderOf(Memory& shared) : shared_(shared) {}

  __device__ int slot() const { return ring_.slot; }
  __device__ void await() const { shared_.full[ring_.slot].wait(ring_.phase); }
  __device__ void advance() { ring_.advance(); }

  __device__ void release(int slot) {
    if constexpr (kBlocks > 1) {
      shared_.empty[slot].arrive(lane(), lane() < kBlocks);
    } else if (lane() == 0) {
      shared_.empty[slot].arrive();
    }
  }

  // Keeps step with the loader through a tile in which this warpgroup has no column.
  template <class Meanwhile>
  __device__ __forceinline__ void skip(int steps, Meanwhile meanwhile) {
#pragma unroll 1
    for (; steps > 0; --steps, advance()) {
      await();
      __syncwarp();
      release(slot());
      meanwhile();
    }
  }

 private:
  Memory& shared_;
  Ring<std::extent_v<decltype(Memory::stages)>> ring_;
};

using StageReader = StageReaderOf<Shared, kClusterSize>;

__device__ inline int row_boxes(const Tile& tile) { return ceil_div(tile.m, kBoxSize); }

// Where this block's columns begin in the tile.
__device__ inline int block_col() { return cute::block_rank_in_cluster() * kBlockCols; }

__device__ inline int first_col(int consumer) { return block_col() + consumer * kBoxSize; }

// How many of this block's boxes of `b` hold a column.
__device__ inline int col_boxes(const Tile& tile) {
  return ceil_div(min(max(tile.n - block_col(), 0), kBlockCols), kBoxSize);
}

}  // namespace groupmm::sm90
