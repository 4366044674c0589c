// The fallback GEMM, which takes any strides and alignment and runs on the matrix cores. f32 stays
// f32, and FP8 is upcast to bf16, which holds it exactly.
#include "../row_scales.cuh"
#include "mainloop.cuh"

namespace groupmm::fallback {

// The type that the matrix cores are given.
template <class Input>
using MathOf = std::conditional_t<kIsFp8<Input>, bf16, Input>;

template <class Math>
using OperandTile = SmemTile<Math, 64 / sizeof(Math)>;

// For FP8: accumulates each scale block along K separately, and adds it to the total, scaled.
class ScaledAccumulation {
 public:
  __device__ __forceinline__ void add(const Tile& tile, const OperandTile<bf16>& a,
                                      const OperandTile<bf16>& b, MfmaAccumulators* accumulators) {
    if (k_to_go_ == 0) begin_block(reread_params().scales, tile);
    multiply(a, b, unscaled_);
    k_done_ += a.kBlockK, k_to_go_ -= a.kBlockK;
    if (k_to_go_ > 0 && k_done_ < tile.k) return;
#pragma unroll
    for (int mfma = 0; mfma < Waves::kMfmaTiles; ++mfma) {
      accumulators[mfma] += of_a_[mfma] * of_b_[mfma % Waves::kRepeatsN] * unscaled_[mfma];
      unscaled_[mfma] = 0;
    }
  }

 private:
  __device__ __forceinline__ void begin_block(const Scales& scales, const Tile& tile) {
    of_a_ = {scales, tile, block_};
#pragma unroll
    for (int repeat = 0; repeat < Waves::kRepeatsN; ++repeat) {
      const int col = Waves::first_col() + repeat * Waves::kRepeatStrideN + lane() % kMfmaSize;
      of_b_[repeat] = scales.of_b_block(tile, block_, col);
    }
    k_to_go_ = scales.block_k, ++block_;
  }

  int k_done_ = 0, k_to_go_ = 0, block_ = 0;
  RowScales<Waves> of_a_{};
  float of_b_[Waves::kRepeatsN] = {};  // of this lane's column in each MFMA tile
  MfmaAccumulators unscaled_[Waves::kMfmaTiles] = {};
};

template <class Input>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(GemmParams) {
  using Math = MathOf<Input>;
  constexpr int kBlockK = OperandTile<Math>::kBlockK;
  using Iterator = TileIterator<Input, kTileSize, kBlockK, kThreads>;
  __shared__ Shared<OperandTile<Math>, Epilogue<Input, Waves>> shared;

  for_each_tile(reread_scheduler, [&](const Tile& tile) {
    MfmaAccumulators accumulators[Waves::kMfmaTiles] = {};
    if (tile.k > 0) {
      const GemmParams& params = reread_params();
      Iterator a(params.a.of<const Input>(tile).from(tile.row, 0), tile.m);
      Iterator b(params.b.of<const Input>(tile).transposed().from(tile.col, 0), tile.n);
      [[maybe_unused]] ScaledAccumulation scaled;
      shared.run(a, b, tile.k, [&](const auto& a_tile, const auto& b_tile) {
        if constexpr (kIsFp8<Input>) {
          scaled.add(tile, a_tile, b_tile, accumulators);
        } else {
          multiply(a_tile, b_tile, accumulators);
        }
      });
    }
    const GemmParams& params = reread_params();
    Epilogue<Input, Waves>::store(params.output, params.scales, tile, accumulators,
                                  shared.sub_tile);
  });
}

template <class Input>
Kernel instance(unsigned macs_per_cycle) {
  const gmm_shape tile{kTileSize, kTileSize, OperandTile<MathOf<Input>>::kBlockK};
  const std::string name =
      "fallback_" + name_of<Input>() + (kIsFp8<Input> ? "_as_bf16_" : "_") + name_of(tile);
  Kernel kernel = describe_gemm<Input>(name, tile, macs_per_cycle);
  kernel.features = GMM_TAKES_RAGGED_ROWS | GMM_TAKES_OPERAND_LISTS | kLinearEpilogue;
  if constexpr (kIsFp8<Input>) {
    kernel.inputs = all_scaled_formats(kDtypeOf<Input>);
    kernel.features |= kAnyColumnScales | GMM_TAKES_ANY_BLOCK_COLS;
    kernel.outputs = kDtypeSet<bf16, f16, f32>;
    kernel.upcasts = true;
  } else {
    kernel.features |= kAllForms | GMM_TAKES_SPLIT_K;
    kernel.outputs = kDtypeSet<Input, f32>;
  }
  kernel.launch = [](const Job& job) { launch_gemm(job, gemm_kernel<Input>, 1); };
  kernel.preload = [] { preload(gemm_kernel<Input>); };
  return kernel;
}

static std::vector<Kernel> kernels(unsigned /*architecture*/) {
  return {instance<bf16>(128), instance<f16>(128), instance<f32>(64), instance<e4m3>(128),
          instance<e4m3_fnuz>(128)};
}

const Registration registration({.order = 50,
                                 .interpreted = {0x90a, 0x942, 0x950},
                                 .kernels = kernels});

}  // namespace groupmm::fallback
