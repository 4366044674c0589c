// The pipelined kernels for 16-bit inputs: all that an expert layer needs for long groups.
#pragma once

#include "activation_epilogue.cuh"

namespace groupmm::pipelined {

constexpr int kSubTiles = 4, kTileM = kSubTiles * kSubTileM;
using Accumulators = Waves<kSubTiles>::Accumulators;

// The tile's own K, and then any extra K.
template <class Input, bool kAIsKMajor, bool kBIsKMajor>
__device__ __forceinline__ void multiply(const Tile& tile, Accumulators& accumulators) {
  using A = Loader<Input, kTileM, kAIsKMajor>;
  using B = Loader<Input, kTileN, kBIsKMajor>;
  if (tile.k == 0) return;
  const int parts = kAIsKMajor && params().extra_k > 0 ? 2 : 1;
#pragma nounroll
  for (int part = 0; part < parts; ++part) {
    const Thread thread;
    const Params& given = params();
    const Operand &a = part ? given.extra_a : given.a, &b = part ? given.extra_b : given.b;
    const int32_t* index = kAIsKMajor && !part ? given.a_index : nullptr;
    const auto rows = [&](int line) {
      const int row = consecutive(tile.row, tile.m)(line);
      return index && row != kNoLine ? index[tile.start + row] : row;
    };
    const Product<A, B> product{{thread, a.of<const Input>(tile), rows, index != nullptr},
                                {thread, b.of<const Input>(tile).transposed(), given.columns(tile)},
                                part ? given.extra_k : tile.k};
    accumulate(thread, lds<kTileM>(), product, tile.m, accumulators);
  }
}

// A weight gradient, one of whose operands has a row index along K. The core gives it fewer than
// 2^24 rows.
template <class Input>
class GatheringProduct
    : public Product<Loader<Input, kTileM, false>, Loader<Input, kTileN, false>> {
 public:
  using A = typename GatheringProduct::Product::A;

  __device__ __forceinline__ GatheringProduct(const Thread& thread, const Params& given,
                                              const Tile& tile)
      : GatheringProduct(thread, given, tile, given.a.of<const Input>(tile),
                         given.b.of<const Input>(tile).transposed()) {}

  // The indices are then a k-block ahead of their use.
  __device__ __forceinline__ void seek(uint32_t first_k) {
    GatheringProduct::Product::seek(first_k);
    uint32_t offset = (first_k + A::Tile::k_of(thread_, 0)) * sizeof(int32_t);
    asm("" : "+v"(offset));  // so that the loads differ only by immediate offsets
#pragma unroll
    for (int i = 0; i < A::kLoads; ++i) {
      rows_[i] = index_.load_word(offset + i * A::Tile::kLoadsApart * sizeof(int32_t));
    }
  }

  __device__ uint32_t further_in_a(int load) const { return __umul24(rows_[load], a_stride_); }
  __device__ uint32_t further_in_b(int load) const { return __umul24(rows_[load], b_stride_); }

 private:
  // To its loader, the gathered operand has every k in its first row.
  __device__ __forceinline__ GatheringProduct(const Thread& thread, const Params& given,
                                              const Tile& tile, Matrix<const Input> a,
                                              Matrix<const Input> b)
      : GatheringProduct::Product{
            {thread, {a.data, 1, given.a_index ? 0 : a.col_stride}, consecutive(tile.row, tile.m)},
            {thread, {b.data, 1, given.b_index ? 0 : b.col_stride}, consecutive(tile.col, tile.n)},
            tile.k},
        thread_(thread),
        index_(uniform((given.a_index ? given.a_index : given.b_index) + tile.start),
               tile.k * sizeof(int32_t)),
        a_stride_(given.a_index ? a.col_stride * sizeof(Input) : 0),
        b_stride_(given.b_index ? b.col_stride * sizeof(Input) : 0) {}

  const Thread& thread_;
  Buffer index_;
  uint32_t a_stride_, b_stride_, rows_[A::kLoads];
};

template <class Input, bool kAIsKMajor, bool kBIsKMajor>
__global__ void __launch_bounds__(kThreads) gemm_kernel(Params) {
  for_each_tile(reread_scheduler, [](const Tile& tile) {
    Accumulators accumulators;
    clear(accumulators);
    multiply<Input, kAIsKMajor, kBIsKMajor>(tile, accumulators);
    store<Input>(params().output, {}, tile, accumulators, lds<kTileM>());
  });
}

template <class Input>
__global__ void __launch_bounds__(kThreads) gathering_kernel(Params) {
  for_each_tile(reread_scheduler, [](const Tile& tile) {
    Accumulators accumulators;
    clear(accumulators);
    if (tile.k > 0) {
      const Thread thread;
      const GatheringProduct<Input> product(thread, params(), tile);
      accumulate(thread, lds<kTileM>(), product, tile.m, accumulators);
    }
    store<Input>(params().output, {}, tile, accumulators, lds<kTileM>());
  });
}

template <class Input, bool kBIsKMajor>
__global__ void __launch_bounds__(kThreads) activated_kernel(Params) {
  for_each_tile(reread_scheduler, [](const Tile& tile) {
    Accumulators accumulators;
    clear(accumulators);
    multiply<Input, true, kBIsKMajor>(tile, accumulators);
    ActivationEpilogue<Input, Input>::store(lds<kTileM>(), tile, accumulators);
  });
}

template <class Input>
Kernel plain(unsigned architecture) {
  static constexpr void (*kKernels[2][2])(Params) = {
      {gemm_kernel<Input, false, false>, gemm_kernel<Input, false, true>},
      {gemm_kernel<Input, true, false>, gemm_kernel<Input, true, true>}};
  Kernel kernel = describe<Input>(architecture, kTileM, "");
  kernel.outputs = kDtypeSet<Input, f32>;
  kernel.features =
      kAllForms | kLinearEpilogue | GMM_TAKES_OPERAND_LISTS | GMM_TAKES_SPLIT_K | GMM_TAKES_EXTRA_K;
  kernel.launch = [](const Job& job) { launch(job, by_layouts(kKernels, job.gemm())); };
  kernel.preload = [] { preload_all(kKernels); };
  return kernel;
}

template <class Input>
Kernel gathering(unsigned architecture) {
  Kernel kernel = describe<Input>(architecture, kTileM, "_gather");
  kernel.outputs = kDtypeSet<Input, f32>;
  kernel.features = GMM_TAKES_RAGGED_K | GMM_TAKES_GATHER | GMM_TAKES_ACCUMULATE |
                    GMM_TAKES_OPERAND_LISTS | GMM_TAKES_SPLIT_K;
  kernel.a.layout = GMM_COLUMN_MAJOR;
  kernel.b.layout = GMM_ROW_MAJOR;
  kernel.launch = [](const Job& job) { launch(job, gathering_kernel<Input>); };
  kernel.preload = [] { preload(gathering_kernel<Input>); };
  return kernel;
}

// Both run the same code. A kernel that declares a row index gets no call without one.
template <class Input>
Kernel activated(unsigned architecture, bool gathers) {
  Kernel kernel =
      describe<Input>(architecture, kTileM, gathers ? "_activated_gather" : "_activated");
  kernel.operation = GMM_ACTIVATED_GEMM;
  kernel.outputs = kDtypeSet<Input>;
  kernel.features = GMM_TAKES_RAGGED_ROWS | GMM_TAKES_OPERAND_LISTS | GMM_TAKES_HIDDEN |
                    GMM_TAKES_EXTRA_K | GMM_TAKES_BIAS | (gathers ? GMM_TAKES_GATHER : 0);
  kernel.a.layout = GMM_ROW_MAJOR;
  kernel.d = {.layout = GMM_ROW_MAJOR, .contiguous_multiple = experts::kVectorCols};
  kernel.launch = [](const Job& job) {
    const bool b_is_k_major = job.gemm().b.layout == GMM_COLUMN_MAJOR;
    launch(job, b_is_k_major ? activated_kernel<Input, true> : activated_kernel<Input, false>);
  };
  kernel.preload = [] {
    preload(activated_kernel<Input, true>);
    preload(activated_kernel<Input, false>);
  };
  return kernel;
}

template <class Input>
std::vector<Kernel> kernels(unsigned architecture) {
  return {plain<Input>(architecture), gathering<Input>(architecture),
          activated<Input>(architecture, false), activated<Input>(architecture, true)};
}

}  // namespace groupmm::pipelined
