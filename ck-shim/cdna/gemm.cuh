// The tuned kernels: ck_tile's persistent GroupedGemmKernel, with its tensor views and
// pipeline, under our own tile loop and epilogue.
//
// It serves FP8 too. For tensor and row scales, ck_tile's QuantGroupedGemmKernel runs the same
// pipeline and differs only in the epilogue, which we replace.
#pragma once

#include "../gemm_params.cuh"
#include "../row_scales.cuh"
#include "pipeline.cuh"
#include "sliding_view.cuh"
#include "words.cuh"

namespace groupmm::cdna {

// All that GroupedGemmKernel needs of an epilogue type. ck_tile's own epilogue takes no run-time
// arguments, and rounds before it scales or adds.
struct OutputTraits {
  using ODataType = float;
  using DsDataType = ck::tuple<>;
  using DsLayout = ck::tuple<>;
  static constexpr ck::index_t GetVectorSizeC() { return 1; }
  static constexpr ck::index_t GetVectorSizeD(auto) { return 1; }
};

template <class Config>
class PersistentGemm
    : ck::GroupedGemmKernel<typename PipelineTypes<Config>::Partitioner,
                            typename PipelineTypes<Config>::Pipeline, OutputTraits> {
  using Input = typename Config::Input;
  using Views = typename PersistentGemm::Base;
  using Pipeline = typename PersistentGemm::GemmPipeline;
  using Partitioner = typename PersistentGemm::TilePartitioner;
  using Waves = typename PipelineTypes<Config>::Waves;
  using Store = Epilogue<Input, Waves>;

 public:
  __device__ __forceinline__ static void run() {
    __shared__ union {
      char smem_tiles[Pipeline::GetSmemSize()];
      typename Store::SubTile sub_tile;
    } shared;
    static_assert(sizeof shared == Config::kSharedBytes && PersistentGemm::kBlockSize == kThreads);
    for_each_tile(reread_scheduler, [&](const Tile& tile) {
      // A path that skips the epilogue would need wait states after the MFMAs, which LLVM misses.
      __builtin_assume(tile.m > 0 && tile.n > 0);
      const auto result = multiply(reread_params(), tile, shared.smem_tiles);
      typename Store::Accumulators accumulators;
      static_assert(sizeof accumulators == sizeof result.get_thread_buffer());
      __builtin_memcpy(accumulators, &result.get_thread_buffer(), sizeof accumulators);
      const GemmParams& params = reread_params();
      if constexpr (kIsFp8<Input>) scale_rows(params.scales, tile, accumulators);
      Store::store(params.output, params.scales, tile, accumulators, shared.sub_tile);
    });
  }

 private:
  __device__ __forceinline__ static void scale_rows(const Scales& scales, const Tile& tile,
                                                    typename Store::Accumulators& accumulators) {
    if (tile.k == 0) return;
    const RowScales<Waves> row_scales(scales, tile, 0);
#pragma unroll
    for (int mfma = 0; mfma < Waves::kMfmaTiles; ++mfma) accumulators[mfma] *= row_scales[mfma];
  }

  // ck_tile is given each tile as a GEMM of its own, so no view spans 2 GiB however large the group
  // is. A tile with K = 0 has empty views, and may have no operands.
  __device__ __forceinline__ static auto multiply(const GemmParams& params, const Tile& tile,
                                                  void* smem_tiles) {
    Matrix<const Input> a{}, b{};
    if (tile.k > 0) {
      a = params.a.of<const Input>(tile).from(tile.row, 0);
      b = params.b.of<const Input>(tile).from(0, tile.col);
    }
    a.data = uniform(a.data);
    b.data = uniform(b.data);
    const int a_stride = uniform(int(Config::kAIsKMajor ? a.row_stride : a.col_stride));
    const int b_stride = uniform(int(Config::kBIsKMajor ? b.col_stride : b.row_stride));
    const typename Views::KernelArgs args{{a.data}, {b.data}, {},         nullptr,   tile.m,
                                          tile.n,   tile.k,   {a_stride}, {b_stride}};
    const auto views = Views::MakeGemmPadViews(
        Views::MakeGemmTensorViews({a.data}, {b.data}, {}, nullptr, args, tile.k));
    const auto operands = ck::make_tuple(
        sliding<Config::kAIsKMajor>(views[Views::I0][Views::I0], tile.m, tile.k, a_stride),
        sliding<Config::kBIsKMajor>(views[Views::I1][Views::I0], tile.n, tile.k, b_stride),
        views[Views::I2], views[Views::I3]);
    const auto windows = Views::MakeGemmTileWindows(operands, 0, 0);

    // The pipeline's main loop needs two k-blocks or more. A k-block of zeros costs less than the
    // two further copies of the pipeline that ck_tile has for a shorter K.
    const int k_blocks = max(2, Partitioner::GetLoopNum(tile.k));
    return Pipeline{}(windows[Views::I0], windows[Views::I1], k_blocks, smem_tiles);
  }

  // K padding masks by each lane's coordinates, so ck_tile must move a padded K-major operand's
  // window itself. That move is along the contiguous dimension, where the offsets cannot wrap.
  template <bool kIsKMajor, class View>
  __device__ static auto sliding(const View& view, int extent, int k, int leading_dimension) {
    if constexpr (kIsKMajor && Config::kIsPadded) {
      return ck::make_tuple(view);
    } else {
      return ck::make_tuple(
          SlidingView<View, Config::kBlockK, kIsKMajor>(view, extent, k, leading_dimension));
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(kThreads, Config::kCtasPerCu) grouped_gemm_kernel(GemmParams) {
  // Host compilation would spend as long on these templates as each device's, and would see another
  // wave size.
#ifdef __HIP_DEVICE_COMPILE__
  if constexpr (wave_tile_k<typename Config::Input>() > 0) PersistentGemm<Config>::run();
#endif
}

template <class Config>
gmm_operand_rule operand_rule(gmm_layout layout, bool is_k_major) {
  // ck_tile loads whole vectors, and is silently wrong if the contiguous dimension ends within one.
  constexpr uint32_t kVector = kVectorBytes / sizeof(typename Config::Input);
  return {.layout = layout,
          .contiguous_multiple = is_k_major && !Config::kIsPadded ? Config::kBlockK : kVector,
          // ck_tile's offsets are signed 32-bit counts of bytes, and a tile's side is up to 256.
          .max_leading_dimension_bytes = 1 << 22};
}

template <class Config, class Input>
Kernel instance(unsigned architecture, unsigned macs_per_cycle) {
  constexpr const char* kLayoutNames[] = {"_rc_", "_rr_", "_cr_"};
  const gmm_shape tile{Config::kBlockM, Config::kBlockN, Config::kBlockK};
  const std::string name = architecture_name(architecture) + "_" + name_of<Input>() +
                           kLayoutNames[Config::kLayouts] + name_of(tile) +
                           (Config::kIsPadded ? "_padded" : "");
  Kernel kernel = describe_gemm<Input>(name, tile, macs_per_cycle);
  kernel.features = GMM_TAKES_RAGGED_ROWS | GMM_TAKES_OPERAND_LISTS | kLinearEpilogue;
  if constexpr (kIsFp8<Input>) {
    kernel.inputs = scaled_formats(kDtypeOf<Input>, {Scaling::kTensor, Scaling::kRow});
    kernel.features |= kAnyColumnScales;
    kernel.outputs = kDtypeSet<bf16, f16, f32>;
  } else {
    kernel.features |= kAllForms | GMM_TAKES_SPLIT_K;
    kernel.outputs = kDtypeSet<Input, f32>;
  }
  kernel.is_tuned = true;
  kernel.alignment_bytes = kVectorBytes;
  kernel.a = operand_rule<Config>(Config::kAIsKMajor ? GMM_ROW_MAJOR : GMM_COLUMN_MAJOR,
                                  Config::kAIsKMajor);
  kernel.b = operand_rule<Config>(Config::kBIsKMajor ? GMM_COLUMN_MAJOR : GMM_ROW_MAJOR,
                                  Config::kBIsKMajor);
  kernel.shared_bytes = Config::kSharedBytes;
  kernel.launch = [](const Job& job) {
    launch_gemm(job, grouped_gemm_kernel<Config>, Config::kCtasPerCu);
  };
  kernel.preload = [] { preload(grouped_gemm_kernel<Config>); };
  return kernel;
}

}  // namespace groupmm::cdna
