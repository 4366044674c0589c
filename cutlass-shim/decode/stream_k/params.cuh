// A stream-K kernel's configuration and arguments.
#pragma once

#include <cutlass/fast_math.h>

#include "../address.cuh"
#include "quantized_b.cuh"

namespace groupmm::decode::stream_k {

// Of L2, and of the banks of shared memory.
constexpr int kLineBytes = 128;

// A and B are swapped in the MMA, so that a tile of few rows wastes little of it.
constexpr int kMmaRows = 8, kMmaCols = 16;

constexpr int kStages = 2;

enum class Operands {
  kAlike,       // both have the input's type
  kResidentA,   // A is in 16 bits, and is quantised here: see resident_a.cuh
  kQuantizedB,  // see quantized_b.cuh
  kSharedA,     // the same, but A is not in a warp's stages: see ../round_robin/
};

template <class Input_, class Scheduler_, int kBlockM_, int kBlockN_, int kMostWarps_,
          Operands kOperands = Operands::kAlike>
struct Config {
  using Input = Input_;
  using Scheduler = Scheduler_;
  static constexpr int kBlockM = kBlockM_, kBlockN = kBlockN_, kMostWarps = kMostWarps_;
  static constexpr bool kQuantizes = kOperands == Operands::kResidentA;
  static constexpr bool kDequantizes = kOperands >= Operands::kQuantizedB;
  static constexpr bool kStagesA = !kQuantizes && kOperands != Operands::kSharedA;
  // A quantised B with 8-bit codes has half of this k-block.
  static constexpr int kBlockK = kDequantizes ? 2 * kRowBytes : kRowBytes / sizeof(Input);
  static constexpr int kMmasM = kBlockM / kMmaRows, kMmasN = kBlockN / kMmaCols;
  static constexpr int kPairs = kBlockN / 2;  // of columns: see `Columns`
  // Sorted rows in FP8 leave the activation to the launch that quantises it.
  static constexpr bool kMayActivate = Scheduler::kReadsIds || !kIsFp8<Input>;
  static_assert(!kStagesA || kBlockM <= kWarpSize, "a lane holds the address of one row of A");
};

// Lane `4 * g + t` has rows `2 * t` and `2 * t + 1` of an MMA, for two columns that depend on `g`.
template <class Config>
struct Accumulators {
  static constexpr int kCount = Config::kMmasM * Config::kMmasN * 4;

  float values[Config::kMmasM][Config::kMmasN][/*column*/ 2][/*row*/ 2];

  __device__ float& operator[](int i) { return (&values[0][0][0][0])[i]; }
};

// Which two columns of B a lane has. They are neighbours, or else a gate and its up.
struct Columns {
  int step, second;  // pair `i` is the columns `i * step` and `i * step + second`
  int pairs;

  __device__ int of(int pair, int which) const { return pair * step + which * second; }
};

struct Params {
  const char* a;
  uint32_t a_ld_bytes;
  Operand b;
  Output output;
  Columns columns;
  int k;
  gmm_dtype token_dtype;  // that of a 16-bit D, and of an A that is quantised here

  // The first load waits for several divisions by these.
  cutlass::FastDivmod k_blocks, warps, ctas;
  cutlass::FastDivmod tile_rows;     // at most the configuration's; a stage has room for no more
  cutlass::FastDivmod tiles_across;  // a CTA's N-tiles, which have `pairs_across` pairs together
  int pairs_across;

  Scales scales;
  cutlass::FastDivmod scale_cols;  // how many columns of B share a scale

  bool has_activation;
  gmm_formula formula;

  QuantizedB quantized;

  // The block of B's scales along N that has this column.
  __device__ int scale_block_of(int col) const {
    const bool is_after = col >= scales.split_col;
    return scale_cols.div(col - (is_after ? scales.split_col : 0)) +
           (is_after ? scales.split_block : 0);
  }
};

__device__ inline int ceil_div(int value, const cutlass::FastDivmod& by) {
  return by.div(value + by.divisor - 1);
}
using groupmm::ceil_div;

// Up to `tile_rows` rows of one group.
struct MTile {
  int group, first_row, rows;
};

}  // namespace groupmm::decode::stream_k
