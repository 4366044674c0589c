// One k-block of an operand in LDS: which lane loads which vector, where it goes, and how the
// MFMAs' fragments are read. A line is a row of A or a column of B.
//
// In each layout, the lanes that LDS serves together touch different banks. `k_of` and `line_of`
// give the first element of a lane's load. If the operand is K-major, a wave's lines are
// consecutive, and its first load of lane 0 has the first.
//
// A lane finds its fragment of 16 lines at one of a few places, `place(index)`, and a constant
// further. `where` gives that index and that constant, for lines so much further than the wave's
// first.
#pragma once

#include "waves.cuh"

namespace groupmm::pipelined {

// A line's bytes in a k-block. Two stages of a whole tile then take 128 KiB on gfx950, or else 64.
constexpr int line_bytes(bool is_cdna4) { return is_cdna4 ? 128 : 64; }

constexpr int kLineBytes = line_bytes(mfma::kIsCdna4), kFragmentBytes = sizeof(Fragment);
// A k-step is what one fragment of each lane covers.
constexpr int kSteps = kLineBytes / (mfma::kQuarters * kFragmentBytes);

struct Where {
  int index, offset;
};

template <class Input, int kLines>
struct SmemTileShape {
  static constexpr int kBlockK = kLineBytes / sizeof(Input), kBytes = kLines * kLineBytes;
  static constexpr int kVector = kFragmentBytes / sizeof(Input), kWaveLines = kLines / kWaves;
  static constexpr int kLoads = kBytes / (kWaves * kWarpSize * kFragmentBytes);
  static constexpr int kPlaces = 2;

  __device__ static Fragment read(SharedBytes* from) { return in_lds<Fragment>(from, 0); }
};

template <class Input, int kLines, bool kIsKMajor, bool kIsDirect = mfma::kIsCdna4>
struct SmemTile;

// gfx950 loads a wave's vectors straight into consecutive places, so the swizzle lies in which
// vector a lane loads. Here LDS has whole lines.
template <class Input, int kLines>
struct SmemTile<Input, kLines, true, true> : SmemTileShape<Input, kLines> {
  __device__ static unsigned swizzle(unsigned line) { return line / 2 % 8; }

  __device__ static unsigned line_of(const Thread& thread, int load) {
    return thread.wave * SmemTile::kWaveLines + load * 8 + thread.lane / 8;
  }

  __device__ static unsigned k_of(const Thread& thread, int load) {
    return (thread.lane % 8 ^ swizzle(line_of(thread, load))) * SmemTile::kVector;
  }

  __device__ static unsigned place(const Thread& thread, unsigned first, int index) {
    const unsigned vector = (index * mfma::kQuarters + thread.quarter) ^ swizzle(thread.line);
    return (first + thread.line) * kLineBytes + vector * kFragmentBytes;
  }

  static constexpr Where where(int further, int step) { return {step, further * kLineBytes}; }
};

// Here LDS has all lines for each k, and the reads transpose.
template <class Input, int kLines>
struct SmemTile<Input, kLines, false, true> : SmemTileShape<Input, kLines> {
  static_assert(sizeof(Input) == 2 && kLines == 256);
  static constexpr int kRowBytes = kLines * sizeof(Input), kPlaces = 8;
  static constexpr int kLoadsApart = 2;  // along K

  // In lines. It moves whole runs of 16.
  __device__ static unsigned swizzle(unsigned k) { return (k % 4 + k / 8 % 2 * 4) * mfma::kSide; }

  __device__ static unsigned k_of(const Thread& thread, int load) {
    return thread.wave * 8 + load * kLoadsApart + thread.lane / 32;
  }

  __device__ static unsigned line_of(const Thread& thread, int load) {
    return thread.lane % 32 * SmemTile::kVector ^ swizzle(k_of(thread, load));
  }

  // In each read, 16 lanes address four k of 16 lines, and each of them receives one line.
  __device__ static unsigned place(const Thread& thread, unsigned first, int index) {
    const unsigned k = thread.quarter * 8 + thread.line / 4;
    const unsigned line = ((first + index * mfma::kSide) ^ swizzle(k)) + thread.line % 4 * 4;
    return k * kRowBytes + line * sizeof(Input);
  }

  static constexpr Where where(int further, int step) {
    return {further % 128 / mfma::kSide, step * 32 * kRowBytes + further / 128 * kRowBytes / 2};
  }

  __device__ __forceinline__ static Fragment read(SharedBytes* lds) {
    Vector<uint32_t, 2> halves[2] = {};
#ifdef __gfx950__
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto& from = in_lds<Vector<short, 4>>(lds, half * 4 * kRowBytes);
      halves[half] =
          __builtin_bit_cast(Vector<uint32_t, 2>, __builtin_amdgcn_ds_read_tr16_b64_v4i16(&from));
    }
#endif
    return __builtin_shufflevector(halves[0], halves[1], 0, 1, 2, 3);
  }
};

// The other architectures load into registers. LDS has all lines for each quarter of K, whichever
// way the operand lies, so an operand that is not K-major is transposed as it is written.
template <class Input, int kLines, bool kIsKMajor>
struct SmemTile<Input, kLines, kIsKMajor, false> : SmemTileShape<Input, kLines> {
  static_assert(kIsKMajor || (sizeof(Input) == 2 && kLines == 256));

  static constexpr int kLoadsApart = 1;  // along K, unless it is K-major

  __device__ static unsigned place_of(unsigned line, unsigned quarter) {
    const unsigned swizzle = quarter * 2 ^ line / 8 % 2 ^ line / 16 % 2 * 4;
    return (quarter * kLines + (line ^ swizzle)) * kFragmentBytes;
  }

  __device__ static unsigned line_of(const Thread& thread, int load) {
    return thread.wave * SmemTile::kWaveLines +
           (kIsKMajor ? load * 16 + thread.lane / 4 : thread.lane % 4 * SmemTile::kVector);
  }

  __device__ static unsigned k_of(const Thread& thread, int load) {
    return kIsKMajor ? thread.lane % 4 * SmemTile::kVector : thread.lane / 4 * 2 + load;
  }

  template <int kLoads>
  __device__ __forceinline__ static void write(SharedBytes* lds, const Thread& thread,
                                               const Fragment (&loaded)[kLoads]) {
    if constexpr (kIsKMajor) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        in_lds<Fragment>(lds, place_of(line_of(thread, i), thread.lane % 4)) = loaded[i];
      }
    } else {
      const unsigned first = place_of(line_of(thread, 0), thread.quarter) + thread.line / 4 * 4;
#pragma unroll
      for (int i = 0; i < SmemTile::kVector; ++i) {
        in_lds<uint32_t>(lds, first ^ i * kFragmentBytes) = __builtin_amdgcn_perm(
            loaded[1][i / 2], loaded[0][i / 2], i % 2 ? 0x07060302 : 0x05040100);
      }
    }
  }

  __device__ static unsigned place(const Thread& thread, unsigned first, int index) {
    return place_of(first + index * mfma::kSide + thread.line, thread.quarter);
  }

  static constexpr Where where(int further, int /*step*/) {
    return {further % 32 / mfma::kSide, further / 32 * 32 * kFragmentBytes};
  }
};

// Reads a wave's fragments from a tile that begins at `start` of a stage.
template <class Tile>
class FragmentReader {
 public:
  __device__ __forceinline__ FragmentReader(const Thread& thread, unsigned start, unsigned first) {
#pragma unroll
    for (int i = 0; i < Tile::kPlaces; ++i) {
      places_[i] = start + Tile::place(thread, first, i);
      asm("" : "+v"(places_[i]));  // so that only the constants go into the instructions
    }
  }

  __device__ __forceinline__ Fragment read(SharedBytes* stage, int further, int step) const {
    const Where where = Tile::where(further, step);
    return Tile::read(stage + places_[where.index] + where.offset);
  }

 private:
  unsigned places_[Tile::kPlaces];
};

}  // namespace groupmm::pipelined
