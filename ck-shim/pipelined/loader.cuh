// Brings one operand's k-blocks from global memory into LDS, 16 bytes to a load.
//
// A wave has a 64-bit base address, which moves along K. Its lanes' 32-bit offsets stay, and span
// at most 64 leading dimensions. A lane that has nothing to load is out of range, and gets zeros.
#pragma once

#include "operand.cuh"
#include "smem_tile.cuh"

namespace groupmm::pipelined {

constexpr uint32_t kMostLeadingDimensionBytes = 1 << 22;
// Stands for a line that the tile lacks.
constexpr int kNoLine = -1;

template <class Input_, int kLines, bool kIsKMajor>
class Loader {
 public:
  using Input = Input_;
  using Tile = SmemTile<Input, kLines, kIsKMajor>;
  static constexpr int kLoads = Tile::kLoads;

  // What registers hold of a k-block until `store`. On gfx950 it is unused.
  struct Loaded {
    Fragment vectors[kLoads];
  };

  // `operand` is lines by K, and `source` gives the one that a line of the tile stands for. Each
  // run of 32 must be consecutive, unless they are gathered from the operand's first 2 GiB.
  template <class Source>
  __device__ __forceinline__ Loader(const Thread& thread, Matrix<const Input> operand,
                                    Source source, bool is_gathered = false) {
    const uint32_t leading =
        uniform(uint32_t((kIsKMajor ? operand.row_stride : operand.col_stride) * sizeof(Input)));
    const uint32_t line_stride = kIsKMajor ? leading : sizeof(Input);
    k_stride_ = kIsKMajor ? sizeof(Input) : leading;
    int first = 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int line = source(Tile::line_of(thread, i));
      if (kIsKMajor && i == 0 && !is_gathered) first = uniform(line);
      offsets_[i] = line == kNoLine ? Buffer::kMostBytes
                                    : (line - first) * line_stride + kSlack - i * kShift +
                                          Tile::k_of(thread, i) * k_stride_;
    }
    origin_ = uniform(reinterpret_cast<const char*>(operand.data) + int64_t(first) * line_stride -
                      kSlack);
    next_ = Buffer(origin_);
    wave_place_ = uniform(thread.wave * kLoads * kShift);
  }

  // The next load begins at `k`.
  __device__ __forceinline__ void seek(uint32_t k) {
    // A scalar offset takes fewer instructions than an address, and a leading dimension fits it.
    if constexpr (kIsKMajor) {
      along_line_ = k * sizeof(Input);
    } else {
      next_ = Buffer(origin_ + uint64_t(k) * k_stride_);
    }
  }

  // The same, in a matrix that lies so many elements after the operand.
  __device__ __forceinline__ void seek(uint32_t k, int64_t further) {
    next_ = Buffer(origin_ + uint64_t(k) * k_stride_ + further * int64_t(sizeof(Input)));
  }

  // Loads the first `k` of a k-block if it `exists`, and zeros for the rest. `further` gives the
  // bytes to add to each load's offset.
  template <class Further>
  __device__ __forceinline__ Loaded load(const Thread& thread, SharedBytes* lds, bool exists, int k,
                                         Further further) {
    next_.resize(exists ? Buffer::kMostBytes : 0);
    uint32_t offsets[kLoads];
    Loaded loaded{};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const bool is_within = k == Tile::kBlockK || int(Tile::k_of(thread, i)) < k;
      offsets[i] = is_within ? offsets_[i] + further(i) : Buffer::kMostBytes;
      if constexpr (!mfma::kIsCdna4) loaded.vectors[i] = next_.load(offsets[i], along_line_);
    }
    if constexpr (mfma::kIsCdna4) next_.load_to_lds(offsets, along_line_, lds + wave_place_);
    return loaded;
  }

  __device__ __forceinline__ static void store(const Thread& thread, SharedBytes* lds,
                                               Loaded loaded) {
    if constexpr (!mfma::kIsCdna4) {
      if constexpr (mfma::kIsHalved<Input>) {
#pragma unroll
        for (Fragment& vector : loaded.vectors) vector = mfma::halved_as_fnuz(vector);
      }
      Tile::write(lds, thread, loaded.vectors);
    }
  }

 private:
  // A wave's loads into LDS differ by an immediate offset, which moves the global address too. The
  // lanes' offsets undo that, and the slack keeps them from going below zero.
  static constexpr int kShift = mfma::kIsCdna4 ? kWarpSize * kFragmentBytes : 0;
  static constexpr int kSlack = (kLoads - 1) * kShift;

  const char* origin_;
  Buffer next_;
  uint32_t along_line_ = 0, k_stride_, wave_place_, offsets_[kLoads];
};

// The `count` lines from `first` on, as a loader's `source`.
__device__ inline auto consecutive(int first, int count) {
  return [=](int line) { return line < count ? first + line : kNoLine; };
}

// Two operands whose k-blocks follow each other in memory. Other products derive from it, and hide
// its functions.
template <class LoaderA, class LoaderB>
struct Product {
  using A = LoaderA;
  using B = LoaderB;

  A a;
  B b;
  int k;

  // It may be past the last k-block, but then nothing is loaded.
  __device__ __forceinline__ void seek(uint32_t first_k) { a.seek(first_k), b.seek(first_k); }

  __device__ static uint32_t further_in_a(int /*load*/) { return 0; }
  __device__ static uint32_t further_in_b(int /*load*/) { return 0; }
};

}  // namespace groupmm::pipelined
