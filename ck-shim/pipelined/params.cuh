// What the pipelined kernels for dense operands share: their parameters, launch and description.
#pragma once

#include "../gemm_params.cuh"
#include "mainloop.cuh"

namespace groupmm::pipelined {

constexpr int kThreads = kWaves * kWarpSize;

struct Params : GemmParams {
  // Of ragged rows or of ragged K. At most one is set.
  const int32_t *a_index, *b_index;
  Operand extra_a, extra_b;
  int extra_k;
  // If not 0, a tile has gates in its first half and their ups, from so much further, in its
  // second.
  int gate_cols;
  gmm_activation activation;
  gmm_matrix d_scales;

  // The columns of `b` that a tile's stand for, as a loader's `source`.
  __device__ auto columns(const Tile& tile) const {
    return [=, gate_cols = gate_cols](int line) {
      if (gate_cols == 0) return consecutive(tile.col, tile.n)(line);
      constexpr int kHalf = kTileN / 2;
      return consecutive(tile.col / 2 + line / kHalf * gate_cols, tile.n / 2)(line % kHalf);
    };
  }
};

__device__ inline const Params& params() { return reread_params<Params>(); }

// The CTA's LDS, for tiles of up to so many rows.
template <int kTileM>
__device__ __forceinline__ SharedBytes* lds() {
  __shared__ __align__(1024) char bytes[lds_bytes(mfma::kIsCdna4, kTileM)];
  return (SharedBytes*)bytes;
}

template <class Input, int kRepeats>
__device__ __forceinline__ void store(const Output& output, const Scales& scales, const Tile& tile,
                                      const mfma::Sums (&accumulators)[kRepeats][kRepeatsN],
                                      SharedBytes* lds) {
  typename Waves<kRepeats / kRepeatsM>::SubTile sub_tile{{lds}};
  Epilogue<Input, Waves<kRepeats / kRepeatsM>>::store(output, scales, tile, accumulators, sub_tile);
}

// `kernels` has one for an A that is K-major or not, and likewise for B.
template <class Function>
Function by_layouts(const Function (&kernels)[2][2], const gmm_gemm& gemm) {
  return kernels[gemm.a.layout == GMM_ROW_MAJOR][gemm.b.layout == GMM_COLUMN_MAJOR];
}

template <class Function>
void preload_all(const Function (&kernels)[2][2]) {
  for (const auto& pair : kernels) {
    for (const Function kernel : pair) preload(kernel);
  }
}

inline void launch(const Job& job, void (*kernel)(Params)) {
  const gmm_gemm& gemm = job.gemm();
  // With finer shares of the rows, the self-test would not reach the loop for whole tiles.
  Params params{prepare_gemm(job, job.kernel.tile.m / 2), gemm.a.row_index, gemm.b.row_index};
  if (params.a_index) params.a.start_stride = 0;
  if (params.b_index) params.b.start_stride = 0;
  if (const gmm_extra_k* extra = gemm.extra) {
    params.extra_a = {extra->a.first, 0, extra->a.first.row_stride};
    params.extra_b = {extra->b.first, extra->b.group_stride};
    params.extra_k = extra->k;
  }
  if (const gmm_activation* activation = gemm.epilogue.activation) {
    const bool has_halves = activation->formula.gating == GMM_HALVES && !activation->is_backward;
    params.gate_cols = has_halves ? activation->width : 0;
    params.activation = *activation;
    params.d_scales = gemm.d.scales.first;
    params.scales.output_is_f16 = gemm.epilogue.token_dtype == GMM_F16;
  }
  enqueue(job, kernel, {job.resident_ctas(1), kThreads}, params);
}

// What the main loop needs of the operands, for tiles of up to `tile_m` rows.
template <class Input>
void describe_mainloop(Kernel& kernel, unsigned architecture, int tile_m) {
  kernel.is_tuned = true;
  kernel.alignment_bytes = kFragmentBytes;
  kernel.a = kernel.b = {.contiguous_multiple = kFragmentBytes / sizeof(Input),
                         .max_leading_dimension_bytes = kMostLeadingDimensionBytes};
  kernel.shared_bytes = lds_bytes(architecture == 0x950, tile_m);
}

// Nothing has been timed, so a CU is given the MACs per cycle that ck_tile's kernels have.
template <class Input>
Kernel describe(unsigned architecture, int tile_m, const char* variant) {
  const gmm_shape tile{tile_m, kTileN, line_bytes(architecture == 0x950) / int(sizeof(Input))};
  Kernel kernel = describe_gemm<Input>(
      architecture_name(architecture) + "_" + name_of<Input>() + "_" + name_of(tile) + variant,
      tile, 2048 / sizeof(Input));
  describe_mainloop<Input>(kernel, architecture, tile_m);
  kernel.trims_rows = true;
  return kernel;
}

}  // namespace groupmm::pipelined
