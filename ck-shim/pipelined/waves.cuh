// How a CTA's eight waves share a tile, and where its accumulators are.
//
// A tile has 256 columns, and up to four sub-tiles of 64 rows. Two waves share each sub-tile's rows
// and four its columns, so a tile with fewer sub-tiles gives every wave less to do.
#pragma once

#include "../mfma.cuh"

namespace groupmm::pipelined {

constexpr int kWaves = 8, kTileN = 256, kSubTileM = 64;
// A wave's MFMA tiles along M in one sub-tile, and along N.
constexpr int kRepeatsM = 2, kRepeatsN = 4;

// The compiler would otherwise keep all that follows from it in registers, from tile to tile.
__device__ __forceinline__ unsigned thread_index() {
  unsigned thread = threadIdx.x;
  asm volatile("" : "+v"(thread));
  __builtin_assume(thread < kWaves * kWarpSize);
  return thread;
}

struct Thread {
  unsigned index = thread_index(), lane = index % kWarpSize, wave = index / kWarpSize;
  // Its line and its quarter of K in an MFMA.
  unsigned line = lane % mfma::kSide, quarter = lane / mfma::kSide;
  // Of its wave, in a sub-tile.
  unsigned first_row = wave / 4 * kRepeatsM * mfma::kSide;
  unsigned first_col = wave % 4 * kRepeatsN * mfma::kSide;

  // Of an MFMA tile of its wave, from that wave's first.
  __device__ static constexpr int rows_before(int repeat) {
    return repeat / kRepeatsM * kSubTileM + repeat % kRepeatsM * mfma::kSide;
  }

  // Its accumulators in an MFMA tile are four neighbours in one row.
  __device__ unsigned row(int repeat) const { return first_row + line + rows_before(repeat); }
  __device__ unsigned col(int repeat) const {
    return first_col + quarter * 4 + repeat * mfma::kSide;
  }
};

// Calls `body` with each index as a constant.
template <int kCount, int kIndex = 0, class Body>
__device__ __forceinline__ void unrolled(Body body) {
  if constexpr (kIndex < kCount) {
    [[clang::always_inline]] body(std::integral_constant<int, kIndex>{});
    unrolled<kCount, kIndex + 1>(body);
  }
}

template <class T>
__device__ __forceinline__ auto& in_lds(SharedBytes* lds, unsigned offset) {
  return *(__attribute__((address_space(3))) T*)(lds + offset);
}

// The compiler is not told the value. It would otherwise keep a second copy of the accumulators,
// for the paths that skip a loop.
template <int kRepeats>
__device__ __forceinline__ void clear(mfma::Sums (&accumulators)[kRepeats][kRepeatsN]) {
#pragma unroll
  for (int i = 0; i < kRepeats * kRepeatsN; ++i) {
    mfma::Sums zeros{};
    asm volatile("" : "+v"(zeros));
    accumulators[i / kRepeatsN][i % kRepeatsN] = zeros;
  }
}

// 64 KiB of results in LDS, on their way from the MFMAs' layout to rows. `Four` holds what a lane
// has of one MFMA tile.
template <class Four>
struct StagedRows {
  static constexpr int kElementBytes = sizeof(Four) / 4, kRowBytes = kTileN * kElementBytes;
  static constexpr int kRows = (64 << 10) / kRowBytes;

  SharedBytes* lds;

  // The 16 bytes from `col` on.
  template <class Part>
  __device__ __forceinline__ auto& at(unsigned row, unsigned col) const {
    // Lanes write one column of 16 rows, which this spreads over the banks.
    return in_lds<Part>(lds, row * kRowBytes + (col * kElementBytes ^ row % mfma::kSide * 16));
  }

  // Registers cannot be indexed at run time, so each value of `top` has its own branch.
  template <int kCount>
  __device__ __forceinline__ void write(const Four (&results)[kCount][kRepeatsN], int top) const {
    const Thread thread;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (top != Thread::rows_before(i) / kRows * kRows) continue;
      const StagedRows below{lds + Thread::rows_before(i) % kRows * kRowBytes};
#pragma unroll
      for (int j = 0; j < kRepeatsN; ++j) {
        below.at<Four>(thread.row(0), thread.col(j)) = results[i][j];
      }
    }
  }
};

// What `Epilogue` needs to know.
template <int kSubTiles>
struct Waves {
  static constexpr int kThreads = kWaves * kWarpSize;
  static constexpr int kSubTileM = StagedRows<mfma::Sums>::kRows, kSubTileN = kTileN;

  using Accumulators = mfma::Sums[kSubTiles * kRepeatsM][kRepeatsN];

  struct SubTile : StagedRows<mfma::Sums> {
    __device__ __forceinline__ void write(const Accumulators& accumulators, int top, int) const {
      StagedRows::write(accumulators, top);
    }

    __device__ __forceinline__ Vector<float, 8> read(int row, int col) const {
      const mfma::Sums low = at<mfma::Sums>(row, col), high = at<mfma::Sums>(row, col + 4);
      return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
    }
  };
};

}  // namespace groupmm::pipelined
