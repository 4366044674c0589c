// One step of a factor in shared memory: how it is laid out, filled and read.
#pragma once

#include <algorithm>
#include <cute/arch/copy_sm75.hpp>

#include "operand.cuh"
#include "warps.cuh"
#include "words.cuh"

namespace groupmm::sm80 {

// `kExtent` rows of `a` or columns of `b`, by `kDepth`. Its lines run as they do in global memory,
// in panels of up to 128 bytes, which both ldmatrix and wgmma can read.
template <class Input_, int kExtent_, int kDepth_, bool kAlongDepth_>
struct Slab {
  using Input = Input_;
  static constexpr int kExtent = kExtent_, kDepth = kDepth_;
  static constexpr bool kAlongDepth = kAlongDepth_;
  static constexpr int kChunk = kVectorBytes / sizeof(Input);
  static constexpr int kLines = kAlongDepth ? kExtent : kDepth;
  static constexpr int kLineLength = kAlongDepth ? kDepth : kExtent;
  static constexpr int kLineBytes = kLineLength * sizeof(Input), kBytes = kLines * kLineBytes;
  static constexpr unsigned kPanelWidth = std::min(128, kLineBytes);
  static constexpr int kPanelBytes = kLines * kPanelWidth;
  // ldmatrix transposes only 16-bit elements.
  static constexpr bool kIsReadByWords = !kAlongDepth && sizeof(Input) == 4;

  // Each line's chunks are permuted, so that the lines of one read fall in different banks.
  __host__ __device__ static constexpr uint32_t in_line(unsigned line, unsigned element) {
    const unsigned byte = element * sizeof(Input);
    const unsigned chunks = kIsReadByWords ? 2 * line : line * kPanelWidth / 128;
    const unsigned twist = chunks * kVectorBytes % kPanelWidth;
    return byte / kPanelWidth * kPanelBytes + line * kPanelWidth + (byte % kPanelWidth ^ twist);
  }

  __host__ __device__ static constexpr uint32_t at(int place, int depth) {
    return kAlongDepth ? in_line(place, depth) : in_line(depth, place);
  }

  // The offset of a sum of coordinates that share no bits. Only three bits of `constant` need an
  // instruction, and the rest becomes an immediate, so a few registers address a whole slab.
  __device__ static uint32_t join(uint32_t variable, uint32_t constant) {
    constexpr uint32_t kTwisted = kPanelWidth - kVectorBytes;
    return (variable ^ (constant & kTwisted)) + (constant & ~kTwisted);
  }
};

// A thread's part in copying a strip to slabs. Places past the strip's extent are left as they
// were, since they only reach sums that are never stored.
template <class Slab, int kThreads>
class Loader {
  using Input = typename Slab::Input;
  // Eight threads fill a cache line. Further copies along a line need no address of their own.
  static constexpr int kAcross =
      std::min(Slab::kLineBytes / kVectorBytes, std::max(8, kThreads / Slab::kLines));
  static constexpr int kLineStep = kThreads / kAcross, kElementStep = kAcross * Slab::kChunk;
  static constexpr int kPerLine = Slab::kLineLength / kElementStep;

  __host__ __device__ static constexpr int line_of(int copy) { return copy / kPerLine * kLineStep; }
  __host__ __device__ static constexpr int element_of(int copy) {
    return copy % kPerLine * kElementStep;
  }

 public:
  static constexpr int kCopies = Slab::kLines / kLineStep * kPerLine;

  // How far along the extent a copy lies from the thread's first.
  __host__ __device__ static constexpr int place_of(int copy) {
    return Slab::kAlongDepth ? line_of(copy) : element_of(copy);
  }

  // Copies the last step, which alone may be partial: it reads nothing outside the strip, and
  // writes zeros past its depth. `strip` has its extent as rows, and `slab` is a shared address.
  __device__ __forceinline__ void start(Matrix<const Input> strip, int extent, int depth,
                                        uint32_t slab) {
    const unsigned thread = thread_index();
    const int line = thread / kAcross, element = thread % kAcross * Slab::kChunk;
    to_ = Slab::in_line(line, element);
    line_stride_ = (Slab::kAlongDepth ? strip.row_stride : strip.col_stride) * sizeof(Input);
    next_ = reinterpret_cast<const char*>(strip.data + element) + uint64_t(line_stride_) * line;
    places_left_ = extent - (Slab::kAlongDepth ? line : element);

    const int step = (depth - 1) / Slab::kDepth, rest = depth - step * Slab::kDepth;
    const int lines = (Slab::kAlongDepth ? extent : rest) - line;
    const int elements = (Slab::kAlongDepth ? rest : extent) - element;
    const char* const last = next_ + step * step_bytes();
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int count =
          line_of(i) < lines ? max(0, min(elements - element_of(i), Slab::kChunk)) : 0;
      // CUTLASS's wrapper copies a whole chunk or none.
      asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(slab + to(i)),
                   "l"(from(last, i)), "r"(count * int(sizeof(Input))));
    }
  }

  // Starts one copy of the next whole step. A chunk may end in its line's padding.
  __device__ __forceinline__ void copy(int index, uint32_t slab) const {
    asm volatile(
        "{ .reg .pred p; setp.gt.s32 p, %2, %3;\n"
        "  @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16; }" ::"r"(slab + to(index)),
        "l"(from(next_, index)), "r"(places_left_), "r"(place_of(index)));
  }

  __device__ __forceinline__ void advance() { next_ += step_bytes(); }

  // Later copies do nothing.
  __device__ __forceinline__ void stop() { places_left_ = 0; }

 private:
  __device__ uint64_t step_bytes() const {
    return Slab::kAlongDepth ? Slab::kLineBytes : uint64_t(line_stride_) * Slab::kDepth;
  }
  __device__ uint32_t to(int copy) const {
    return Slab::join(to_, Slab::in_line(line_of(copy), element_of(copy)));
  }
  __device__ const char* from(const char* step, int copy) const {
    return step + uint64_t(line_stride_) * line_of(copy) + element_of(copy) * sizeof(Input);
  }

  const char* next_;
  uint32_t to_, line_stride_;
  int places_left_;
};

// A warp's registers for 16 places by two chunks of depth: a quarter of that in each.
using Fragment = uint32_t[4];

// Reads fragments in the order of mma.sync, which for `a` goes through the places first, and for
// `b` through the depth.
template <class Slab, bool kPlacesFirst>
class Reader {
 public:
  // `slab` is the shared address of the first stage's.
  __device__ Reader(uint32_t slab, int first_place, int lane) {
    const int quarter = lane / 8, row = lane % 8;
    const int place = first_place + place_of(quarter), depth = depth_of(quarter);
    mine_ = Slab::kIsReadByWords ? Slab::at(first_place + lane / 4, lane % 4)
            : Slab::kAlongDepth  ? Slab::at(place + row, depth)
                                 : Slab::at(place, depth + row);
    mine_ += slab;
  }

  // `place` counts from the first, and shares no bits with it.
  __device__ __forceinline__ void read(int stage_offset, int place, int depth, Fragment& to) const {
    const auto find = [&](int place, int depth) {
      return __cvta_shared_to_generic(Slab::join(mine_, Slab::at(place, depth)) + stage_offset);
    };
    if constexpr (Slab::kIsReadByWords) {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        to[quarter] =
            *static_cast<uint32_t*>(find(place + place_of(quarter), depth + depth_of(quarter)));
      }
    } else {
      using Load =
          std::conditional_t<Slab::kAlongDepth, cute::SM75_U32x4_LDSM_N, cute::SM75_U16x8_LDSM_T>;
      Load::copy(*static_cast<cute::uint128_t*>(find(place, depth)), to[0], to[1], to[2], to[3]);
    }
  }

 private:
  __device__ static int place_of(int quarter) {
    return (kPlacesFirst ? quarter % 2 : quarter / 2) * 8;
  }
  __device__ static int depth_of(int quarter) {
    return (kPlacesFirst ? quarter / 2 : quarter % 2) * Slab::kChunk;
  }

  uint32_t mine_;
};

}  // namespace groupmm::sm80
