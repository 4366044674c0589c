// One k-block of an operand in shared memory: its layout, and how it is written and read.
#pragma once

#include <algorithm>
#include <cute/arch/copy_sm75.hpp>

#include "operand.cuh"
#include "warp_layout.cuh"
#include "words.cuh"

namespace groupmm::sm80 {

// `kBlockMN` rows of A or columns of B, by `kBlockK`. It is K-major or MN-major, as the operand is
// in global memory. As in CUTLASS's pitch-linear layouts, an element has a `contiguous` and a
// `strided` coordinate. The contiguous dimension is split into panels of up to 128 bytes, which
// both ldmatrix and wgmma can read.
template <class Input_, int kBlockMN_, int kBlockK_, bool kKMajor_>
struct SmemTile {
  using Input = Input_;
  static constexpr int kBlockMN = kBlockMN_, kBlockK = kBlockK_;
  static constexpr bool kKMajor = kKMajor_;
  static constexpr int kVector = kVectorBytes / sizeof(Input);
  static constexpr int kStrided = kKMajor ? kBlockMN : kBlockK;
  static constexpr int kContiguous = kKMajor ? kBlockK : kBlockMN;
  static constexpr int kContiguousBytes = kContiguous * sizeof(Input),
                       kBytes = kStrided * kContiguousBytes;
  static constexpr unsigned kPanelWidth = std::min(128, kContiguousBytes);
  static constexpr int kPanelBytes = kStrided * kPanelWidth;
  // ldmatrix transposes only 16-bit elements.
  static constexpr bool kIsReadByWords = !kKMajor && sizeof(Input) == 4;

  // The byte offset of an element. An XOR swizzle of the 16-byte vectors avoids bank conflicts.
  __host__ __device__ static constexpr uint32_t offset_of(unsigned strided, unsigned contiguous) {
    const unsigned byte = contiguous * sizeof(Input);
    const unsigned vectors = kIsReadByWords ? 2 * strided : strided * kPanelWidth / 128;
    const unsigned swizzle = vectors * kVectorBytes % kPanelWidth;
    return byte / kPanelWidth * kPanelBytes + strided * kPanelWidth +
           (byte % kPanelWidth ^ swizzle);
  }

  __host__ __device__ static constexpr uint32_t at(int mn, int k) {
    return kKMajor ? offset_of(mn, k) : offset_of(k, mn);
  }

  // Combines the offsets of two coordinates that share no bits. Only three bits of `constant` need
  // an instruction, and the rest becomes an immediate, so a few registers address the whole tile.
  __device__ static uint32_t join(uint32_t variable, uint32_t constant) {
    constexpr uint32_t kSwizzledBits = kPanelWidth - kVectorBytes;
    return (variable ^ (constant & kSwizzledBits)) + (constant & ~kSwizzledBits);
  }
};

// One thread's part of the cp.async copies of an operand. Shared memory past the tile's M or N is
// left as it was, since it only reaches accumulators that are never stored.
template <class Layout, int kThreads>
class AsyncCopy {
  using Input = typename Layout::Input;
  // Eight threads cover a cache line. Further copies along the contiguous dimension need no address
  // register of their own.
  static constexpr int kThreadsAcross =
      std::min(Layout::kContiguousBytes / kVectorBytes, std::max(8, kThreads / Layout::kStrided));
  static constexpr int kCopyStride = kThreads / kThreadsAcross,
                       kCopySpan = kThreadsAcross * Layout::kVector;
  static constexpr int kCopiesAcross = Layout::kContiguous / kCopySpan;

  __host__ __device__ static constexpr int strided_of(int copy) {
    return copy / kCopiesAcross * kCopyStride;
  }
  __host__ __device__ static constexpr int contiguous_of(int copy) {
    return copy % kCopiesAcross * kCopySpan;
  }

 public:
  static constexpr int kCopies = Layout::kStrided / kCopyStride * kCopiesAcross;

  // How far along M or N a copy lies from the thread's first.
  __host__ __device__ static constexpr int mn_of(int copy) {
    return Layout::kKMajor ? strided_of(copy) : contiguous_of(copy);
  }

  // Copies the last k-block, which alone may be partial: it reads nothing outside `gmem`, and
  // writes zeros past K. `gmem` has M or N as its rows, and `smem` is a shared-memory address.
  __device__ __forceinline__ void start(Matrix<const Input> gmem, int extent, int k,
                                        uint32_t smem) {
    const unsigned thread = thread_index();
    const int strided = thread / kThreadsAcross,
              contiguous = thread % kThreadsAcross * Layout::kVector;
    to_ = Layout::offset_of(strided, contiguous);
    ld_bytes_ = (Layout::kKMajor ? gmem.row_stride : gmem.col_stride) * sizeof(Input);
    next_ = reinterpret_cast<const char*>(gmem.data + contiguous) + uint64_t(ld_bytes_) * strided;
    mn_left_ = extent - (Layout::kKMajor ? strided : contiguous);

    const int k_block = (k - 1) / Layout::kBlockK, rest = k - k_block * Layout::kBlockK;
    const int strided_left = (Layout::kKMajor ? extent : rest) - strided;
    const int contiguous_left = (Layout::kKMajor ? rest : extent) - contiguous;
    const char* const last = next_ + k_block * k_block_bytes();
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int count = strided_of(i) < strided_left
                            ? max(0, min(contiguous_left - contiguous_of(i), Layout::kVector))
                            : 0;
      // CUTLASS's wrapper copies all 16 bytes or none.
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(smem + to(i)),
                   "l"(from(last, i)), "r"(count * int(sizeof(Input))));
    }
  }

  // Starts one copy of the next whole k-block. It may end in the leading dimension's padding.
  __device__ __forceinline__ void copy(int index, uint32_t smem) const {
    asm volatile(
        "{ .reg .pred p; setp.gt.s32 p, %2, %3;\n"
        "  @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(smem + to(index)),
        "l"(from(next_, index)), "r"(mn_left_), "r"(mn_of(index)));
  }

  __device__ __forceinline__ void advance() { next_ += k_block_bytes(); }

  // Later copies do nothing.
  __device__ __forceinline__ void stop() { mn_left_ = 0; }

 private:
  __device__ uint64_t k_block_bytes() const {
    return Layout::kKMajor ? Layout::kContiguousBytes : uint64_t(ld_bytes_) * Layout::kBlockK;
  }
  __device__ uint32_t to(int copy) const {
    return Layout::join(to_, Layout::offset_of(strided_of(copy), contiguous_of(copy)));
  }
  __device__ const char* from(const char* k_block, int copy) const {
    return k_block + uint64_t(ld_bytes_) * strided_of(copy) + contiguous_of(copy) * sizeof(Input);
  }

  const char* next_;
  uint32_t to_, ld_bytes_;
  int mn_left_;
};

// A warp's registers for 16 rows of A, or columns of B, by one MMA k-step. Each holds a quarter.
using Fragment = uint32_t[4];

// Reads fragments in mma.sync's register order, which is M first for A, and K first for B.
template <class Layout, bool kMNFirst>
class FragmentReader {
 public:
  // `smem` is the shared-memory address of the operand's tile in the first stage.
  __device__ FragmentReader(uint32_t smem, int first_mn, int lane) {
    const int quarter = lane / 8, row = lane % 8;
    const int mn = first_mn + mn_of(quarter), k = k_of(quarter);
    mine_ = Layout::kIsReadByWords ? Layout::at(first_mn + lane / 4, lane % 4)
            : Layout::kKMajor      ? Layout::at(mn + row, k)
                                   : Layout::at(mn, k + row);
    mine_ += smem;
  }

  // `mn` counts from `first_mn`, and shares no bits with it.
  __device__ __forceinline__ void read(int stage_offset, int mn, int k, Fragment& to) const {
    const auto find = [&](int mn, int k) {
      return __cvta_shared_to_generic(Layout::join(mine_, Layout::at(mn, k)) + stage_offset);
    };
    if constexpr (Layout::kIsReadByWords) {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        to[quarter] = *static_cast<uint32_t*>(find(mn + mn_of(quarter), k + k_of(quarter)));
      }
    } else {
      using Load =
          std::conditional_t<Layout::kKMajor, cute::SM75_U32x4_LDSM_N, cute::SM75_U16x8_LDSM_T>;
      Load::copy(*static_cast<cute::uint128_t*>(find(mn, k)), to[0], to[1], to[2], to[3]);
    }
  }

 private:
  __device__ static int mn_of(int quarter) { return (kMNFirst ? quarter % 2 : quarter / 2) * 8; }
  __device__ static int k_of(int quarter) {
    return (kMNFirst ? quarter / 2 : quarter % 2) * Layout::kVector;
  }

  uint32_t mine_;
};

}  // namespace groupmm::sm80
