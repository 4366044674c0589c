// One thread's part of the cp.async copies of a k-block of A and B.
//
// Nothing outside an operand is read, although an adapter's rank may end K or N anywhere.
#pragma once

#include "address.cuh"
#include "small_m/segments.cuh"
#include "small_m_mma.cuh"
#include "stage.cuh"

namespace groupmm::decode {

using small_m::opaque;

// The slow path, for an operand whose contiguous dimension begins or ends off a 16-byte boundary.
// With ranks or addresses in device memory, the host cannot know that. `find` gives the address at
// a strided coordinate, or null if that is out of bounds.
template <class Layout, int kThreads, class Find>
__device__ __forceinline__ void load_unaligned_tile(uint32_t smem, int length, Find find) {
  constexpr int kThreadsAcross = Layout::kContiguous / Layout::kVector;
#pragma unroll 1
  for (unsigned i = thread_index(); i < Layout::kStrided * kThreadsAcross; i += kThreads) {
    const int strided = i / kThreadsAcross, contiguous = i % kThreadsAcross * Layout::kVector;
    const auto* const start = reinterpret_cast<const uint16_t*>(find(strided));
    const int count = start ? max(0, min(length - contiguous, Layout::kVector)) : 0;
    const uint32_t to = smem + Layout::offset_of(strided, contiguous);
    if (uintptr_t(start) % kVectorBytes == 0) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to),
                   "l"(start + contiguous), "r"(count * 2));
      continue;
    }
#pragma unroll 1
    for (int j = 0; j < Layout::kVector; ++j) {
      static_cast<uint16_t*>(__cvta_shared_to_generic(to))[j] =
          j < count ? start[contiguous + j] : 0;
    }
  }
}

// Which vectors a thread copies. Neighbouring threads cover the contiguous dimension, and a
// thread's further copies lie along the strided one.
template <class Layout, int kThreads>
struct ThreadMap {
  static constexpr int kThreadsAcross = Layout::kContiguous / Layout::kVector,
                       kCopyStride = kThreads / kThreadsAcross;
  static constexpr int kCopies = ceil_div(Layout::kStrided, kCopyStride);

  __device__ explicit ThreadMap(unsigned thread)
      : strided(thread / kThreadsAcross),
        contiguous(opaque(thread % kThreadsAcross * Layout::kVector)),
        first(opaque(Layout::offset_of(strided, contiguous))) {}

  __device__ uint32_t to(int copy, uint32_t smem) const {
    // The mask changes no address. Without it ptxas 13.0 adds `smem` in the copy itself, which it
    // then encodes as an illegal instruction if that also has a cache policy.
    return Layout::join((first + smem) & INT32_MAX, Layout::offset_of(copy * kCopyStride, 0));
  }

  const int strided, contiguous;
  const uint32_t first;
};

// Copies A, whose rows may be gathered. Shared memory past the tile's rows is left as it was, since
// it only reaches accumulators that are never stored.
template <class Layout, int kThreads>
class CopyA {
  using Input = typename Layout::Input;
  using Map = ThreadMap<Layout, kThreads>;

 public:
  __device__ CopyA(unsigned thread, const gmm_matrix& a, const small_m::Rows& rows)
      : map_(thread),
        mine_(opaque(static_cast<const Input*>(a.data) + map_.contiguous)),
        ld_bytes_(opaque(unsigned(a.row_stride * sizeof(Input)))) {
    rows.at_every<Map::kCopyStride>(map_.strided, rows_);
  }

  __device__ __forceinline__ void load(uint32_t smem, unsigned from_k, int k_left) const {
    const Input* const origin = opaque(mine_ + from_k);
#pragma unroll
    for (int i = 0; i < Map::kCopies; ++i) {
      asm volatile(
          "{ .reg .pred is_there, is_past;\n"
          "  setp.ge.s32 is_there, %2, 0; setp.ge.s32 is_past, %3, %4;\n"
          "  @is_there cp.async.cg.shared.global.L2::128B [%0], [%1], 16, is_past; }" ::"r"(
              map_.to(i, smem)),
          "l"(strided_at(origin, ld_bytes_, rows_[i])), "r"(rows_[i]), "r"(map_.contiguous),
          "r"(k_left));
    }
  }

  __device__ __forceinline__ void load_unaligned(uint32_t smem, int from_k, int k_left,
                                                 const small_m::Rows& rows) const {
    const Input* const origin = mine_ - map_.contiguous + from_k;
    load_unaligned_tile<Layout, kThreads>(smem, k_left, [&](int row) {
      return row < rows.count ? strided_at(origin, ld_bytes_, rows.at(row)) : nullptr;
    });
  }

 private:
  const Map map_;
  const Input* const mine_;
  const uint32_t ld_bytes_;
  int rows_[Map::kCopies];
};

// Copies B. With `kPermutesN`, every 32 columns are permuted so that a thread's accumulators are
// for 8 neighbouring ones.
template <class Layout, int kThreads, bool kPermutesN>
class CopyB {
  using Input = typename Layout::Input;
  using Map = ThreadMap<Layout, kThreads>;
  static_assert(Layout::kStrided % Map::kCopyStride == 0 && (Layout::kKMajor || !kPermutesN));

 public:
  // `weights` is transposed if need be, so that its rows are contiguous. Weights that no other tile
  // reads should not evict A or D from L2.
  __device__ CopyB(unsigned thread, Matrix<const Input> weights, bool are_read_once)
      : map_(thread),
        strided_(opaque(unsigned(source_of(map_.strided)))),
        ld_bytes_(opaque(unsigned(weights.row_stride * sizeof(Input)))),
        mine_(opaque(find(weights.data, strided_, map_.contiguous))),
        policy_(policy(are_read_once)) {}

  // What is out of bounds is zero-filled.
  __device__ __forceinline__ void load(uint32_t smem, int from_strided, int from_contiguous,
                                       int strided_left, int contiguous_left) const {
    const Input* const origin = opaque(find(mine_, from_strided, from_contiguous));
    const int strided_count = map_.contiguous < contiguous_left ? strided_left - strided_ : 0;
#pragma unroll
    for (int i = 0; i < Map::kCopies; ++i) {
      const int further = source_of(i * Map::kCopyStride);
      asm volatile(
          "{ .reg .pred is_past; setp.ge.s32 is_past, %2, %3;\n"
          "  cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, is_past, %4; }" ::
              "r"(map_.to(i, smem)),
          "l"(find(origin, further, 0)), "r"(further), "r"(strided_count), "l"(policy_));
    }
  }

  __device__ __forceinline__ void load_unaligned(uint32_t smem, int from_strided,
                                                 int from_contiguous, int strided_left,
                                                 int contiguous_left) const {
    const Input* const origin = opaque(find(mine_, from_strided, from_contiguous)) -
                                map_.contiguous -
                                uint64_t(ld_bytes_ / sizeof(Input)) * unsigned(strided_);
    load_unaligned_tile<Layout, kThreads>(smem, contiguous_left, [&](int strided) {
      return source_of(strided) < strided_left ? find(origin, source_of(strided), 0) : nullptr;
    });
  }

 private:
  // Maps a strided coordinate in shared memory to that in B. It only permutes bits.
  __device__ static constexpr int source_of(int strided) {
    return kPermutesN ? (strided & ~0b11110) | (strided & 0b110) << 2 | (strided & 0b11000) >> 2
                      : strided;
  }

  // `evict_normal` is not the default, and costs a tenth of the bandwidth.
  __device__ static uint64_t policy(bool evicts_first) {
    uint64_t first, unchanged;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(unchanged));
    return evicts_first ? first : unchanged;
  }

  __device__ const Input* find(const Input* corner, unsigned strided, unsigned contiguous) const {
    return strided_at(corner + contiguous, ld_bytes_, strided);
  }

  const Map map_;
  const int strided_;
  const uint32_t ld_bytes_;
  const Input* const mine_;
  const uint64_t policy_;
};

}  // namespace groupmm::decode
