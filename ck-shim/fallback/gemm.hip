// The kernel of last resort: any strides and alignment, on the matrix cores. f32 stays f32, and
// FP8 is widened to bf16, which holds it exactly.
#include "../row_scales.cuh"
#include "engine.cuh"

namespace groupmm::fallback {

template <class Math>
using StepSlab = Slab<Math, FallbackGemm<Math>::kBlockK>;

// Sums each block of an FP8 tile's depth alone, and then scales it and adds it to the others.
class ScaledSteps {
 public:
  __device__ __forceinline__ void add(const Tile& tile, const StepSlab<bf16>& a,
                                      const StepSlab<bf16>& b, BlockSums* sums) {
    if (done_ % GMM_BLOCK == 0) scales_ = {reread_params().scales, tile, done_ / GMM_BLOCK};
    multiply(a, b, unscaled_);
    done_ += a.kDepth;
    if (done_ % GMM_BLOCK != 0 && done_ < tile.k) return;
#pragma unroll
    for (int block = 0; block < Waves::kBlocks; ++block) {
      sums[block] += scales_[block] * unscaled_[block];
      unscaled_[block] = 0;
    }
  }

 private:
  int done_ = 0;  // of the depth
  RowScales<Waves> scales_{};
  BlockSums unscaled_[Waves::kBlocks] = {};
};

template <class Input>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(ProductParams) {
  using Math = typename FallbackGemm<Input>::Math;
  constexpr int kDepth = StepSlab<Math>::kDepth;
  using Loader = TileIterator<Input, kSize, kDepth, kThreads>;
  __shared__ Shared<StepSlab<Math>, Epilogue<Input, Waves>> shared;

  for_each_tile(reread_params().tiles, [&](const Tile& tile) {
    BlockSums sums[Waves::kBlocks] = {};
    if (tile.k > 0) {
      const ProductParams& params = reread_params();
      Loader a(params.a.of<const Input>(tile).from(tile.row, 0), tile.m);
      Loader b(params.b.of<const Input>(tile).transposed().from(tile.col, 0), tile.n);
      [[maybe_unused]] ScaledSteps steps;
      shared.stream(a, b, tile.k, [&](const auto& a_slab, const auto& b_slab) {
        if constexpr (kIsFp8<Input>) {
          steps.add(tile, a_slab, b_slab, sums);
        } else {
          multiply(a_slab, b_slab, sums);
        }
      });
    }
    const ProductParams& params = reread_params();
    Epilogue<Input, Waves>::store(params.output, params.scales, tile, sums, shared.strip);
  });
}

}  // namespace groupmm::fallback

namespace groupmm {

template <class Input>
void FallbackGemm<Input>::launch(const Job& job) {
  launch_product(job, fallback::gemm_kernel<Input>, 1);
}

template <class Input>
void FallbackGemm<Input>::preload() {
  groupmm::preload(fallback::gemm_kernel<Input>);
}

#define GROUPMM_GENERAL(type, rate) template struct FallbackGemm<type>;
#include "../kernels.def"

}  // namespace groupmm
