// What the warps of a Hopper kernel share: the tile's geometry, shared memory and barriers.
//
// A 16-bit kernel swaps A and B, and so computes the transpose of its tile. D's columns lie on
// wgmma's fixed M and its rows on the variable N, so a tile computes only the rows that its group
// has. The two CTAs of a cluster take 128 columns each, 64 for each consumer warpgroup, and share A
// by multicast. If A is gathered, they take half of the rows each instead, and share B.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/tensor.hpp>

// CuTe makes an omitted initialiser an error in all the code that follows it.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

#include "params.cuh"
#include "registry.cuh"
#include "tile.cuh"
#include "warp.cuh"

namespace groupmm::sm90 {

using cute::GMMA::Major;
using TransactionBarrier = cutlass::arch::ClusterTransactionBarrier;
using ArrivalBarrier = cutlass::arch::ClusterBarrier;

constexpr int kClusterSize = 2;
constexpr int kWarpgroupSize = 128, kConsumers = 2;
constexpr int kConsumerWarps = kConsumers * kWarpgroupSize / kWarpSize;
constexpr int kThreads = (1 + kConsumers) * kWarpgroupSize;

constexpr int kBoxBytes = kBoxSize * kSwizzleBytes;
constexpr int kMaxRows = 256, kHalfRows = kMaxRows / 2, kRowBoxes = kMaxRows / kBoxSize;
constexpr int kCtaN = kConsumers * kBoxSize;
constexpr int kMmaK = 16, kRowMultiple = 16;
constexpr int kStages = 4, kTileStages = 2;

template <class Input>
constexpr int kBlockKOf = kSwizzleBytes / sizeof(Input);

// Whether each CTA has half of a tile's rows, and not half of its columns. A consumer then has 64
// of the columns in each half.
template <Gather kGather>
constexpr bool kSplitsRows = kGather == Gather::kA;

struct alignas(1024) Box {
  char bytes[kBoxBytes];

  // TMA's 128-byte swizzle.
  __device__ static int offset(int outer, int byte) {
    return outer * kSwizzleBytes + (byte ^ (outer % 8 * 16));
  }

  template <class T>
  __device__ T& at(int outer, int byte) {
    return *reinterpret_cast<T*>(bytes + offset(outer, byte));
  }
};

// If the CTAs split the rows, B has the four boxes and A the two.
struct Stage {
  Box a[kRowBoxes], b[kConsumers];
};

struct SharedStorage {
  Stage stages[kStages];
  Box staging[kConsumers][2];
  Tile tiles[kTileStages];
  TransactionBarrier full[kStages];
  TransactionBarrier
      full_before_mask[kStages];  // With K-residue masking, TMA signals this instead.
  ArrivalBarrier empty[kStages];
  TransactionBarrier tile_full[kTileStages];
  TransactionBarrier maps_ready[kTileStages];  // With lists, the warps wait for this instead.
  ArrivalBarrier tile_empty[kTileStages];      // Only the first CTA's are used.
  TransactionBarrier source_full[kConsumers];
  ArrivalBarrier staging_full[kConsumers], staging_empty[kConsumers];
};

// A position in a ring of stages, with the phase of its barriers, as in CUTLASS.
template <int kSize>
struct PipelineState {
  int index = 0, phase = 0;

  __device__ void advance() {
    if (++index == kSize) {
      index = 0;
      phase ^= 1;
    }
  }
};

using StageState = PipelineState<kStages>;

// Tells the compiler that all lanes agree, so that it may use uniform registers and branches.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ inline int warp_in_group() { return threadIdx.x % kWarpgroupSize / kWarpSize; }

// The column and the row of D for this thread's accumulators, with A and B swapped.
__device__ inline int thread_col(int c) { return 16 * warp_in_group() + lane() / 4 + 8 * c; }
__device__ inline int thread_row(int index) { return index / 4 * 8 + lane() % 4 * 2 + index % 2; }

// A wgmma shared-memory descriptor for consecutive boxes, K-major or MN-major.
__device__ inline uint64_t smem_descriptor(const void* boxes, int swizzle_bytes = kSwizzleBytes) {
  using cute::GMMA::LayoutType;
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.start_address_ = cute::cast_smem_ptr_to_uint(boxes) >> 4;
  descriptor.bitfield.leading_byte_offset_ = kBoxSize * swizzle_bytes >> 4;
  descriptor.bitfield.stride_byte_offset_ = 8 * swizzle_bytes >> 4;
  descriptor.bitfield.layout_type_ = uint8_t(swizzle_bytes == 32   ? LayoutType::B32
                                             : swizzle_bytes == 64 ? LayoutType::B64
                                                                   : LayoutType::B128);
  return descriptor;
}

// An address never carries out of a descriptor's low word, so the mainloop needs no 64-bit add.
__device__ inline uint64_t advanced(uint64_t descriptor, uint32_t by_16_bytes) {
  return descriptor >> 32 << 32 | uint32_t(descriptor) + by_16_bytes;
}

// A consumer warp's end of the pipeline, whose stages the TMA warps of `kCtas` CTAs write.
template <class Storage, int kCtas>
class StageConsumerOf {
 public:
  __device__ explicit StageConsumerOf(Storage& shared) : shared_(shared) {}

  __device__ int index() const { return pipe_.index; }
  __device__ void wait() const { shared_.full[pipe_.index].wait(pipe_.phase); }
  __device__ void advance() { pipe_.advance(); }

  __device__ void release(int index) {
    if constexpr (kCtas > 1) {
      shared_.empty[index].arrive(lane(), lane() < kCtas);
    } else if (lane() == 0) {
      shared_.empty[index].arrive();
    }
  }

  // Releases the stages of a tile in which this warpgroup has no column.
  template <class Meanwhile>
  __device__ __forceinline__ void skip(int k_blocks, Meanwhile meanwhile) {
#pragma unroll 1
    for (; k_blocks > 0; --k_blocks, advance()) {
      wait();
      __syncwarp();
      release(index());
      meanwhile();
    }
  }

 private:
  Storage& shared_;
  PipelineState<std::extent_v<decltype(Storage::stages)>> pipe_;
};

using StageConsumer = StageConsumerOf<SharedStorage, kClusterSize>;

__device__ inline int row_boxes(const Tile& tile) { return ceil_div(tile.m, kBoxSize); }

// Where this CTA's columns begin in the tile.
__device__ inline int cta_col() { return cute::block_rank_in_cluster() * kCtaN; }

__device__ inline int first_col(int consumer) { return cta_col() + consumer * kBoxSize; }

// How many of this CTA's boxes of B hold a column.
__device__ inline int col_boxes(const Tile& tile) {
  return ceil_div(min(max(tile.n - cta_col(), 0), kCtaN), kBoxSize);
}

}  // namespace groupmm::sm90
