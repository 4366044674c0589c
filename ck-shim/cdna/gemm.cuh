// The tuned kernels: ck_tile's persistent GroupedGemmKernel, with its partitioner, tensor views and
// pipeline, under our own tile loop and epilogue.
//
// FP8 needs no other: for tensor and row scales, ck_tile's QuantGroupedGemmKernel runs the same
// pipeline, and differs in the epilogue that ours replaces.
#pragma once

#include "../product.cuh"
#include "../row_scales.cuh"
#include "parts.cuh"
#include "sliding_view.cuh"

namespace groupmm::cdna {

// All that GroupedGemmKernel asks of an epilogue's type. Its own would be built with no arguments,
// and would round before it scales or adds.
struct OutputTraits {
  using ODataType = float;
  using DsDataType = ck::tuple<>;
  using DsLayout = ck::tuple<>;
  static constexpr ck::index_t GetVectorSizeC() { return 1; }
  static constexpr ck::index_t GetVectorSizeD(auto) { return 1; }
};

// Tells the compiler that all lanes agree. Otherwise each load becomes a loop over their buffers.
template <class T>
__device__ T uniform(T value) {
  return ck::amd_wave_read_first_lane(value);
}

template <class Config>
class Kernel : ck::GroupedGemmKernel<typename Parts<Config>::Partitioner,
                                     typename Parts<Config>::Pipeline, OutputTraits> {
  using Input = typename Config::Input;
  using Views = typename Kernel::Base;
  using Pipeline = typename Kernel::GemmPipeline;
  using Partitioner = typename Kernel::TilePartitioner;
  using Waves = typename Parts<Config>::Waves;
  using Store = Epilogue<Input, Waves>;

 public:
  __device__ __forceinline__ static void run() {
    __shared__ union {
      char slabs[Pipeline::GetSmemSize()];
      typename Store::Strip strip;
    } shared;
    static_assert(sizeof shared == Config::kSharedBytes && Kernel::kBlockSize == kThreads);
    for_each_tile(reread_params().tiles, cut, [&](const Tile& tile) {
      const auto product = multiply(reread_params(), tile, shared.slabs);
      typename Store::Sums sums;
      static_assert(sizeof sums == sizeof product.get_thread_buffer());
      __builtin_memcpy(sums, &product.get_thread_buffer(), sizeof sums);
      const ProductParams& params = reread_params();
      if constexpr (kIsFp8<Input>) scale_rows(params.scales, tile, sums);
      Store::store(params.output, params.scales, tile, sums, shared.strip);
    });
  }

 private:
  // A group's output lies in memory, so 32 bits count its tiles.
  __device__ static Tile cut(int index, const Group& group, int tile) {
    const auto [down, across] = Partitioner{group.m, group.n}.GetOutputTileIndex(tile);
    const int row = down * Config::kBlockM, col = across * Config::kBlockN;
    return {index, group.start,
            0,     group.k,
            row,   min(Config::kBlockM, group.m - row),
            col,   min(Config::kBlockN, group.n - col)};
  }

  __device__ __forceinline__ static void scale_rows(const Scales& scales, const Tile& tile,
                                                    typename Store::Sums& sums) {
    if (tile.k == 0) return;
    const RowScales<Waves> of_rows(scales, tile, 0);
#pragma unroll
    for (int block = 0; block < Waves::kBlocks; ++block) sums[block] *= of_rows[block];
  }

  // ck_tile is shown each tile as a product of its own, so no view spans 2 GiB however long the
  // group is. A tile of zero depth has empty views, and may have no operands.
  __device__ __forceinline__ static auto multiply(const ProductParams& params, const Tile& tile,
                                                  void* slabs) {
    Matrix<const Input> a{}, b{};
    if (tile.k > 0) {
      a = params.a.of<const Input>(tile).from(tile.row, 0);
      b = params.b.of<const Input>(tile).from(0, tile.col);
    }
    a.data = uniform(a.data);
    b.data = uniform(b.data);
    const int a_stride = uniform(int(Config::kAAlongDepth ? a.row_stride : a.col_stride));
    const int b_stride = uniform(int(Config::kBAlongDepth ? b.col_stride : b.row_stride));
    const typename Views::KernelArgs piece{{a.data}, {b.data}, {},         nullptr,   tile.m,
                                           tile.n,   tile.k,   {a_stride}, {b_stride}};
    const auto views = Views::MakeGemmPadViews(
        Views::MakeGemmTensorViews({a.data}, {b.data}, {}, nullptr, piece, tile.k));
    const auto factors = ck::make_tuple(
        follow<Config::kAAlongDepth>(views[Views::I0][Views::I0], tile.m, tile.k, a_stride),
        follow<Config::kBAlongDepth>(views[Views::I1][Views::I0], tile.n, tile.k, b_stride),
        views[Views::I2], views[Views::I3]);
    const auto windows = Views::MakeGemmTileWindows(factors, 0, 0);

    // The pipeline's loop takes two steps or more. A step of zeros costs less than the two further
    // copies of the pipeline that ck_tile has for shorter depths.
    const int steps = max(2, Partitioner::GetLoopNum(tile.k));
    return Pipeline{}(windows[Views::I0], windows[Views::I1], steps, slabs);
  }

  // Padding masks by each lane's coordinates, so there ck_tile moves the window. It stays in a
  // line.
  template <bool kAlongDepth, class View>
  __device__ static auto follow(const View& view, int extent, int depth, int line_stride) {
    if constexpr (kAlongDepth && Config::kIsPadded) {
      return ck::make_tuple(view);
    } else {
      return ck::make_tuple(
          SlidingView<View, Config::kBlockK, kAlongDepth>(view, extent, depth, line_stride));
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(kThreads, Config::kCtasPerCu) grouped_gemm_kernel(ProductParams) {
  // The host's pass would spend as long on the templates as each device's, and for other waves.
#ifdef __HIP_DEVICE_COMPILE__
  if constexpr (kWaveDepth<typename Config::Input> > 0) Kernel<Config>::run();
#endif
}

}  // namespace groupmm::cdna

namespace groupmm {

template <class Input, Layouts kLayouts, int kM, int kN, int kK, bool kPadded, int kBlocks>
void CdnaGemm<Input, kLayouts, kM, kN, kK, kPadded, kBlocks>::launch(const Job& job) {
  launch_product(job, cdna::grouped_gemm_kernel<CdnaGemm>, kBlocks);
}

template <class Input, Layouts kLayouts, int kM, int kN, int kK, bool kPadded, int kBlocks>
void CdnaGemm<Input, kLayouts, kM, kN, kK, kPadded, kBlocks>::preload() {
  groupmm::preload(cdna::grouped_gemm_kernel<CdnaGemm>);
}

}  // namespace groupmm

// Takes a type, and a row of `kernels.def`.
#define GROUPMM_INSTANTIATE(type, layouts, m, n, k, padded, blocks, rate)                      \
  template struct groupmm::CdnaGemm<groupmm::type, groupmm::Layouts::layouts, m, n, k, padded, \
                                    blocks>;
