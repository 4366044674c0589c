// A thread's part in copying one step of each factor to shared memory.
//
// Nothing outside a factor is read, though a rank may end its depth or its width anywhere.
#pragma once

#include "lines.cuh"
#include "small_m/segments.cuh"
#include "small_m_mma.cuh"
#include "stage.cuh"

namespace groupmm::serving {

using small_m::opaque;

// For a slab whose lines end within a chunk, or begin within one, which only the device knows of a
// rank or an address. `find` gives the start of a line, or null for one that is not there.
template <class Slab, int kThreads, class Find>
__device__ __forceinline__ void load_carefully(uint32_t slab, int length, Find find) {
  constexpr int kAcross = Slab::kLineLength / Slab::kChunk;
#pragma unroll 1
  for (unsigned i = thread_index(); i < Slab::kLines * kAcross; i += kThreads) {
    const int line = i / kAcross, element = i % kAcross * Slab::kChunk;
    const auto* const start = reinterpret_cast<const uint16_t*>(find(line));
    const int count = start ? max(0, min(length - element, Slab::kChunk)) : 0;
    const uint32_t to = slab + Slab::in_line(line, element);
    if (uintptr_t(start) % kVectorBytes == 0) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(start + element),
                   "r"(count * 2));
      continue;
    }
#pragma unroll 1
    for (int j = 0; j < Slab::kChunk; ++j) {
      static_cast<uint16_t*>(__cvta_shared_to_generic(to))[j] = j < count ? start[element + j] : 0;
    }
  }
}

// Neighbouring threads copy the whole chunks of a line, and then go on to later lines.
template <class Slab, int kThreads>
struct Copier {
  static constexpr int kAcross = Slab::kLineLength / Slab::kChunk, kLineStep = kThreads / kAcross;
  static constexpr int kCopies = ceil_div(Slab::kLines, kLineStep);

  __device__ explicit Copier(unsigned thread)
      : line(thread / kAcross),
        element(opaque(thread % kAcross * Slab::kChunk)),
        first(opaque(Slab::in_line(line, element))) {}

  __device__ uint32_t to(int copy, uint32_t slab) const {
    // The mask changes no address. Without it ptxas 13.0 adds `slab` in the copy itself, which it
    // then encodes as an illegal instruction if that also has a cache policy.
    return Slab::join((first + slab) & INT32_MAX, Slab::in_line(copy * kLineStep, 0));
  }

  const int line, element;
  const uint32_t first;
};

// Rows past the tile's are left as they were, since they only reach sums that are never stored.
template <class Slab, int kThreads>
class RowLoader {
  using Input = typename Slab::Input;
  using Part = Copier<Slab, kThreads>;

 public:
  __device__ RowLoader(unsigned thread, const gmm_matrix& a, const small_m::Rows& rows)
      : part_(thread),
        mine_(opaque(static_cast<const Input*>(a.data) + part_.element)),
        stride_(opaque(unsigned(a.row_stride * sizeof(Input)))) {
    rows.at_every<Part::kLineStep>(part_.line, rows_);
  }

  __device__ __forceinline__ void load(uint32_t slab, unsigned from_depth, int depth_left) const {
    const Input* const step = opaque(mine_ + from_depth);
#pragma unroll
    for (int i = 0; i < Part::kCopies; ++i) {
      asm volatile(
          "{ .reg .pred is_there, is_past;\n"
          "  setp.ge.s32 is_there, %2, 0; setp.ge.s32 is_past, %3, %4;\n"
          "  @is_there cp.async.cg.shared.global.L2::128B [%0], [%1], 16, is_past; }" ::"r"(
              part_.to(i, slab)),
          "l"(line_at(step, stride_, rows_[i])), "r"(rows_[i]), "r"(part_.element),
          "r"(depth_left));
    }
  }

  __device__ __forceinline__ void load_odd(uint32_t slab, int from_depth, int depth_left,
                                           const small_m::Rows& rows) const {
    const Input* const step = mine_ - part_.element + from_depth;
    load_carefully<Slab, kThreads>(slab, depth_left, [&](int row) {
      return row < rows.count ? line_at(step, stride_, rows.at(row)) : nullptr;
    });
  }

 private:
  const Part part_;
  const Input* const mine_;
  const uint32_t stride_;
  int rows_[Part::kCopies];
};

// With `kDealsColumns`, the slab's columns are so ordered that of each 32, a thread gets the sums
// of 8 neighbours.
template <class Slab, int kThreads, bool kDealsColumns>
class WeightLoader {
  using Input = typename Slab::Input;
  using Part = Copier<Slab, kThreads>;
  static_assert(Slab::kLines % Part::kLineStep == 0 && (Slab::kAlongDepth || !kDealsColumns));

 public:
  // `lines` are the weights' rows or columns, whichever are contiguous. Weights that no other tile
  // reads should not push the rows or the output from the cache.
  __device__ WeightLoader(unsigned thread, Matrix<const Input> lines, bool are_read_once)
      : part_(thread),
        line_(opaque(unsigned(source_of(part_.line)))),
        stride_(opaque(unsigned(lines.row_stride * sizeof(Input)))),
        mine_(opaque(find(lines.data, line_, part_.element))),
        policy_(policy(are_read_once)) {}

  // What is not there becomes zeros.
  __device__ __forceinline__ void load(uint32_t slab, int from_line, int from_element,
                                       int lines_left, int length_left) const {
    const Input* const step = opaque(find(mine_, from_line, from_element));
    const int lines = part_.element < length_left ? lines_left - line_ : 0;
#pragma unroll
    for (int i = 0; i < Part::kCopies; ++i) {
      const int further = source_of(i * Part::kLineStep);
      asm volatile(
          "{ .reg .pred is_past; setp.ge.s32 is_past, %2, %3;\n"
          "  cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, is_past, %4; }" ::
              "r"(part_.to(i, slab)),
          "l"(find(step, further, 0)), "r"(further), "r"(lines), "l"(policy_));
    }
  }

  __device__ __forceinline__ void load_odd(uint32_t slab, int from_line, int from_element,
                                           int lines_left, int length_left) const {
    const Input* const step = opaque(find(mine_, from_line, from_element)) - part_.element -
                              uint64_t(stride_ / sizeof(Input)) * unsigned(line_);
    load_carefully<Slab, kThreads>(slab, length_left, [&](int line) {
      return source_of(line) < lines_left ? find(step, source_of(line), 0) : nullptr;
    });
  }

 private:
  // Which line of the weights a line of the slab holds. It only moves bits.
  __device__ static constexpr int source_of(int line) {
    return kDealsColumns ? (line & ~0b11110) | (line & 0b110) << 2 | (line & 0b11000) >> 2 : line;
  }

  // `evict_normal` is not the default, and costs a tenth of the bandwidth.
  __device__ static uint64_t policy(bool evicts_first) {
    uint64_t first, unchanged;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(unchanged));
    return evicts_first ? first : unchanged;
  }

  __device__ const Input* find(const Input* corner, unsigned line, unsigned element) const {
    return line_at(corner + element, stride_, line);
  }

  const Part part_;
  const int line_;
  const uint32_t stride_;
  const Input* const mine_;
  const uint64_t policy_;
};

}  // namespace groupmm::serving
