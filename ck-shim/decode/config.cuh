// What the decode kernels share: their configuration and their parameters.
//
// Their time goes to reading weights, which no two waves share. So each lane loads 16 bytes at a
// time of one column, and they go into the MFMA from its registers.
#pragma once

#include <bit>
#include <climits>

#include "../gemm_params.cuh"
#include "../mfma.cuh"
#include "quantized_formats.cuh"

namespace groupmm::decode {

using mfma::kQuarters, mfma::kSide, mfma::Sums;

// A lane has a quarter of each k-block, and that has one scale, but for NVFP4's two.
constexpr int kLaneK = kListedBlockK, kBlockK = kQuarters * kLaneK;
static_assert(kBlockK == GMM_BLOCK);

constexpr int kCtasPerCu = 2;

constexpr int kSums = sizeof(Sums) / sizeof(float);

// A thread's place in an MFMA. Each phase of a kernel makes its own, so that no registers hold the
// addresses of one phase through the others.
struct Thread {
  unsigned index = threadIdx.x;

  __device__ __forceinline__ Thread() { asm volatile("" : "+v"(index)); }

  // It supplies this row and this column. Its sums are for that column.
  __device__ int line() const { return index % kSide; }
  __device__ int quarter() const { return index / kSide % kQuarters; }
  __device__ int first_sum_row() const { return quarter() * kSums; }
};

// LLVM drops the wait for LDS in `__syncthreads` if the pending write comes around a loop's back
// edge. It keeps an explicit one.
__device__ __forceinline__ void barrier() {
  mfma::wait_for_lds();
  __syncthreads();
}

// `Input` is the type of A, which B has too unless it `kIsQuantized`. A wave has loads of `kStages`
// k-blocks in flight.
template <class Input_, bool kIsQuantized_, int kBlockM_, int kStages_>
struct Config {
  using Input = Input_;
  static constexpr bool kIsQuantized = kIsQuantized_;
  static constexpr int kBlockM = kBlockM_, kStages = kStages_;
  static constexpr int kRoundK = kStages * kBlockK;
  static constexpr int kFragmentK = sizeof(Fragment) / sizeof(Input);
  static constexpr int kFragments = kLaneK / kFragmentK;

  // Which of a k-block's fragments is this lane's `i`th. Those that share a scale stay together,
  // and otherwise one load reads 64 contiguous bytes of each line.
  __device__ static int place_of(Thread thread, int i) {
    return kIsQuantized ? thread.quarter() * kFragments + i : i * kQuarters + thread.quarter();
  }
};

// The code of a file is built for every architecture, and is left empty where it is not listed.
#if defined(__gfx942__)
template <class Input>
constexpr bool kIsListed = true;
#elif defined(__gfx950__)
template <class Input>
constexpr bool kIsListed = !std::is_same_v<Input, e4m3_fnuz>;
#else
template <class Input>
constexpr bool kIsListed = !kIsFp8<Input>;
#endif

// The columns of B that make one of D: itself, or a gate and its up.
struct Columns {
  int count;         // of D
  int is_gated;      // 0 or 1
  int step, second;  // column `i` of D is from the columns `i * step` and `i * step + second`

  // How many columns of D a tile makes from so many of B.
  __host__ __device__ int made_from(int tile_cols) const { return tile_cols >> is_gated; }

  // Column `i` of a tile that makes D's from `first` to `end`. Its gates come before its ups, and
  // what lies past the end repeats the last.
  __device__ int of(int i, int tile_cols, int first, int end) const {
    const bool is_up = i >= made_from(tile_cols);
    return min(first + (i & (made_from(tile_cols) - 1)), end - 1) * step + (is_up ? second : 0);
  }
};

// Divides K by that of a block of scales.
struct BlockDivisor {
  unsigned multiplier, shift;

  static BlockDivisor of(unsigned block_k) {
    if (block_k == GMM_WHOLE) return {};
    // It is exact for dividends below 2^26.
    const unsigned divisor = block_k / kLaneK, shift = 26 + std::bit_width(divisor - 1);
    return {unsigned(ceil_div<uint64_t>(uint64_t(1) << shift, divisor)), shift};
  }

  __device__ unsigned block_of(unsigned k) const {
    return uint64_t(k / kLaneK) * multiplier >> shift;
  }
};

enum class Codes { kMxfp4, kNvfp4, kInt4, kE4m3, kE4m3Fnuz };

struct Params {
  gmm_matrix a;
  Operand b;  // the strides of quantised weights count bytes
  Output output;
  Columns columns;
  int k;
  bool has_activation, tokens_are_f16;
  gmm_formula formula;
  Scales scales;

  // Only quantised weights have these.
  Codes codes;
  BlockDivisor blocks;
  gmm_stack zero_points, global_scales;
};

inline void take_quantized_b(const gmm_operand& b, Params& params) {
  const gmm_format& format = b.format;
  if (format.element == GMM_E2M1 || format.element == GMM_U4) {
    params.b.first.col_stride /= 2;
    params.b.group_stride /= 2;
  }
  params.codes = format.element == GMM_U4          ? Codes::kInt4
                 : format.element == GMM_E4M3      ? Codes::kE4m3
                 : format.element == GMM_E4M3_FNUZ ? Codes::kE4m3Fnuz
                 : format.scale == GMM_E8M0        ? Codes::kMxfp4
                                                   : Codes::kNvfp4;
  if (format.element != GMM_E2M1) params.blocks = BlockDivisor::of(format.block_rows);
  if (format.has_zero_points) params.zero_points = b.zero_points;
  params.global_scales = b.global_scales;
  Scales& scales = params.scales;
  scales.b = b.scales.first;
  scales.b_group_stride = b.scales.group_stride;
  // Of the type of E2M1's scales, only the size counts.
  scales.b_dtype = format.element == GMM_E2M1 ? GMM_E8M0 : format.scale;
  scales.block_cols = format.block_cols == GMM_WHOLE ? INT_MAX : format.block_cols;
  scales.split_col = format.split_col;
  scales.split_block = ceil_div(format.split_col, scales.block_cols);
}

template <class Config>
Params params_for(const Job& job, Setup& setup) {
  const gmm_gemm& gemm = job.gemm();
  Params params{gemm.a.first,
                setup.operand(gemm.b, Ragged::kNone),
                setup.output(),
                {gemm.shape.n, 0, 1, 0},
                gemm.shape.k};
  params.tokens_are_f16 = gemm.epilogue.token_dtype == GMM_F16;
  if constexpr (kIsFp8<typename Config::Input>) params.scales = Scales::of(gemm);
  if constexpr (Config::kIsQuantized) take_quantized_b(gemm.b, params);
  if (const gmm_activation* activation = gemm.epilogue.activation) {
    const gmm_gating gating = activation->formula.gating;
    params.has_activation = true;
    params.formula = activation->formula;
    if (gating == GMM_HALVES) params.columns = {activation->width, 1, 1, activation->width};
    if (gating == GMM_INTERLEAVED) params.columns = {activation->width, 1, 2, 1};
  }
  return params;
}

// All but the schedule and the launch.
template <class Config>
Kernel describe(unsigned architecture, const std::string& method, gmm_operation operation,
                int tile_cols, unsigned macs_per_cycle) {
  using Input = typename Config::Input;
  const gmm_shape tile{Config::kBlockM, tile_cols, kBlockK};
  Kernel kernel = describe_gemm<Input>(
      architecture_name(architecture) + "_" + name_of<Input>() + "_" + method + "_" + name_of(tile),
      tile, macs_per_cycle);
  kernel.operation = operation;
  kernel.is_tuned = true;
  kernel.outputs = kDtypeSet<Input, f32>;
  kernel.features = GMM_TAKES_RAGGED_ROWS | GMM_TAKES_BIAS;
  kernel.alignment_bytes = sizeof(Fragment);
  kernel.a = {GMM_ROW_MAJOR, Config::kFragmentK, UINT32_MAX};
  kernel.b = {GMM_COLUMN_MAJOR, Config::kIsQuantized ? kLaneK : Config::kFragmentK};
  if constexpr (kIsFp8<Input>) {
    kernel.inputs =
        scaled_formats(kDtypeOf<Input>, {Scaling::kTensor, Scaling::kRow, Scaling::kBlock});
    kernel.outputs = kDtypeSet<bf16, f16, f32>;
    kernel.features |= kAnyColumnScales | GMM_TAKES_ANY_BLOCK_COLS;
  }
  if constexpr (Config::kIsQuantized) {
    kernel.inputs = quantized_formats<Input>({GMM_E4M3, GMM_E4M3_FNUZ});
    kernel.features |= GMM_TAKES_ANY_BLOCK_COLS | GMM_TAKES_ANY_BLOCK_ROWS;
  } else {
    kernel.features |= GMM_TAKES_OPERAND_LISTS;
  }
  return kernel;
}

}  // namespace groupmm::decode
