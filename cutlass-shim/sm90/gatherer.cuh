// The gather warps, which load an operand that has a row index. TMA cannot look rows up, so they
// use cp.async. That cannot multicast, so each CTA of a cluster has two boxes of the gathered
// operand to itself, and they share the other operand.
//
// A warp has every address of a k-block in registers before the stage is empty. Multiplying them
// out between the copies slows the whole kernel by up to 30%.
#pragma once

#include "roles.cuh"

namespace groupmm::sm90 {

// cp.async is slower unless a warp fills whole 128-byte lines of shared memory.
constexpr int kLanesPerLine = kSwizzleBytes / kChunkBytes;
constexpr int kLinesPerCopy = kWarpSize / kLanesPerLine;
constexpr int kSwizzleLines = 8;  // after so many, the swizzle repeats

__device__ inline int lane_line() { return lane() / kLanesPerLine; }
__device__ inline int lane_chunk() { return lane() % kLanesPerLine; }

// With `zeroes`, it reads nothing. L2 fetches `kPromotion` bytes, as it does for a tensor map.
template <int kPromotion>
__device__ inline void copy_chunk(uint32_t to, const char* from, bool zeroes) {
  asm volatile(
      "{ .reg .pred zeroes; setp.ne.b32 zeroes, %2, 0;"
      " cp.async.cg.shared.global.L2::%3B [%0], [%1], 16, zeroes; }" ::"r"(to),
      "l"(from), "r"(int(zeroes)), "n"(kPromotion));
}

// Keeps the compiler from computing it later.
__device__ inline void pin(const char*& address) { asm volatile("" : "+l"(address)); }

// For a tile of ragged rows. The boxes' lines are rows of A, so it looks them up once.
class RowGatherer {
 public:
  // Lines past the tile's rows meet only accumulators that are not stored, so any row will do.
  __device__ __forceinline__ RowGatherer(const Gathered& from, const Tile& tile, int warp)
      : tile_(tile), first_line_(warp * kLinesPerCopy + lane_line()) {
    const int32_t* const index = from.index + tile.start + tile.row;
    const int any = tile.m > 0 ? __ldg(index) : 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int line = i * kSwizzleLines;
      const int row = line < tile.m - first_line_ ? __ldg(index + first_line_ + line) : any;
      pin(sources_[i] = from.at(row, lane_chunk() * kChunk));
    }
  }

  template <class Fill>
  __device__ __forceinline__ void run(Fill fill) {
#pragma unroll 1
    for (int k = 0; k < tile_.k; k += kBoxSize) fill([&](uint32_t boxes) { copy(k, boxes); });
  }

  __device__ __forceinline__ void copy(int k, uint32_t boxes) {
    const uint32_t to = boxes + Box::offset(first_line_, lane_chunk() * kChunkBytes);
    const bool is_past_k = lane_chunk() * kChunk >= tile_.k - k;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int line = i * kSwizzleLines;
      if (line % (2 * kRowMultiple) == 0 && line >= tile_.m) break;
      copy_chunk<256>(to + line * kSwizzleBytes, sources_[i], is_past_k);
    }
#pragma unroll
    for (const char*& source : sources_) pin(source += kSwizzleBytes);
  }

 private:
  static constexpr int kCopies = kHalfRows / kSwizzleLines;
  static_assert(kGatherWarps<Gather::kA, Major::K> * kLinesPerCopy == kSwizzleLines,
                "a lane's lines have one swizzle");

  const Tile& tile_;
  const int first_line_;
  const char* sources_[kCopies];
};

// For a tile of ragged K. The boxes' lines are the k-block's, so each k-block has other rows.
template <Gather kGather>
class KGatherer {
 public:
  __device__ KGatherer(const Gathered& from, const Tile& tile, int /*warp*/)
      : from_(from), tile_(tile) {}

  // The loops are nested so that no register is moved while a load of the index is on its way to
  // it.
  template <class Fill>
  __device__ __forceinline__ void run(Fill fill) {
    const int first_col = kGather == Gather::kA ? tile_.row : tile_.col + cta_col();
    Rows next = read_index(0), far = read_index(kBatchK);
#pragma unroll 1
    for (int first = 0; first < tile_.k; first += kBatchK) {
      Rows rows = next;
      next = far;
      far = read_index(first + 2 * kBatchK);
#pragma unroll 1
      for (int k = first; k < min(first + kBatchK, tile_.k); k += kBoxSize) {
#pragma unroll
        for (int word = 0; word < kWords; ++word) {
          // A 64-bit multiply for each address would cost the kernel 8%.
          const auto mine = reinterpret_cast<uint64_t>(from_.at(rows.words[word], first_col));
#pragma unroll
          for (int i = 0; i < kLanesPerLine; ++i) {
            const auto line =
                reinterpret_cast<const char*>(__shfl_sync(kAllLanes, mine, i, kLanesPerLine));
            pin(sources_[word * kLanesPerLine + i] = line + lane_chunk() * kChunkBytes);
          }
          rows.words[word] = rows.words[kWords + word];
        }
        fill([&](uint32_t boxes) {
          if (tile_.k - k >= kBoxSize) return copy_lines(boxes, [](int) { return false; });
          copy_lines(boxes, [&](int line) { return line >= tile_.k - k - lane_line(); });
        });
      }
    }
  }

 private:
  static constexpr int kWords = kBoxSize / kWarpSize, kBatchK = 2 * kBoxSize;

  // Those of two k-blocks. The eight lanes that copy a line together hold the rows of all their
  // lines.
  struct Rows {
    int words[2 * kWords];
  };

  __device__ __forceinline__ Rows read_index(int k) const {
    k += lane_chunk() * kLinesPerCopy + lane_line();
    const int32_t* const index = from_.index + tile_.start + k;
    Rows rows;
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      rows.words[i] = i * kWarpSize < tile_.k - k ? __ldg(index + i * kWarpSize) : 0;
    }
    return rows;
  }

  template <class IsPastK>
  __device__ __forceinline__ void copy_lines(uint32_t boxes, IsPastK is_past_k) const {
    const int cols =
        (kGather == Gather::kA ? tile_.m : tile_.n - cta_col()) - lane_chunk() * kChunk;
    const uint32_t first = boxes + Box::offset(lane_line(), lane_chunk() * kChunkBytes);
#pragma unroll
    for (int line = 0; line < kBoxSize; line += kLinesPerCopy) {
      const int within = line % kSwizzleLines;
      const uint32_t to = (first ^ Box::offset(within, 0)) + (line - within) * kSwizzleBytes;
#pragma unroll
      for (int box = 0; box < kConsumers; ++box) {
        copy_chunk<128>(to + box * kBoxBytes, sources_[line / kLinesPerCopy] + box * kSwizzleBytes,
                        box * kBoxSize >= cols || is_past_k(line));
      }
    }
  }

  const Gathered& from_;
  const Tile& tile_;
  const char* sources_[kBoxSize / kLinesPerCopy];
};

template <Gather kGather, Major kMajorA>
using Gatherer = std::conditional_t<kMajorA == Major::K, RowGatherer, KGatherer<kGather>>;

// A gatherer calls `fill` for each k-block, with a function that copies it to the boxes at a shared
// address. Each lane arrives on the stage's `full` barrier when its copies have landed.
template <Gather kGather, Major kMajorA>
__device__ __forceinline__ void run_gather_warp(const Params& params, SharedStorage& shared,
                                                int warp) {
  TileReader tiles(params);
  StageState pipe;
  for (Tile tile; tiles.next(shared, tile);) {
    const auto fill = [&](auto copy) {
      shared.empty[pipe.index].wait(pipe.phase ^ 1);
      copy(cute::cast_smem_ptr_to_uint(shared.stages[pipe.index].b));
      cutlass::arch::cpasync_barrier_arrive_noinc(
          reinterpret_cast<uint64_t*>(&shared.full[pipe.index]));
      pipe.advance();
    };
    const int whole_k = tile.k;
    if (kMajorA == Major::K) tile.k = min(whole_k, params.own_k);
    Gatherer<kGather, kMajorA>(params.gathered, tile, warp).run(fill);
    // The TMA warp loads any extra K.
#pragma unroll 1
    for (int k = round_up(tile.k, kBoxSize); kMajorA == Major::K && k < whole_k; k += kBoxSize) {
      fill([](uint32_t) {});
    }
  }
}

}  // namespace groupmm::sm90
