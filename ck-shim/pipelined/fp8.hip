// The pipelined kernels for FP8. Each k-block is summed apart, and added to the total with its
// scales.
// build: slow
#include "activation_epilogue.cuh"

namespace groupmm::pipelined::fp8 {

// The scaling needs registers, so a tile has half the rows of a 16-bit one.
constexpr int kSubTiles = 2, kTileM = kSubTiles * kSubTileM, kRepeats = kSubTiles * kRepeatsM;
using Accumulators = Waves<kSubTiles>::Accumulators;

// A wave's columns share their scales, and its lanes hold those for this much of K.
constexpr int kChunkK = kWarpSize * GMM_BLOCK;

// The scales of a lane's rows in each k-block of one chunk of K. Each lane loads that of one of
// its wave's rows, and gets the others by shuffles.
template <class Input>
class BlockScaling {
  static_assert(kRepeats == mfma::kQuarters);

 public:
  __device__ __forceinline__ BlockScaling(const Thread& thread, const Params& given,
                                          const Tile& tile, int first_k, int k)
      : line_(thread.line), stride_(given.scales.a.col_stride), last_block_((k - 1) / GMM_BLOCK) {
    const int first_block = first_k / GMM_BLOCK, row = thread.row(thread.quarter);
    of_a_ = (Global*)&given.scales.of_a(tile)(min(row, tile.m - 1), first_block);
    Tile one_column = tile;
    one_column.col = max(given.columns(tile)(thread.first_col), 0);
    of_b_ = given.scales.of_b_block(one_column, first_block + min(thread.lane, last_block_), 0);
  }

  __device__ __forceinline__ void load(uint32_t first_k, bool exists) {
    // An infinite scale would make NaNs of a k-block of zeros.
    const float own =
        loaded_exists_ ? loaded_ * loaded_of_b_ * (mfma::kIsHalved<Input> ? 4 : 1) : 0;
#pragma unroll
    for (int i = 0; i < kRepeats; ++i) next_[i] = of_lane(line_ + i * mfma::kSide, own);
    const uint32_t block = min(first_k / GMM_BLOCK, last_block_);
    loaded_ = of_a_[block * stride_];
    loaded_of_b_ = __int_as_float(__builtin_amdgcn_readlane(__float_as_int(of_b_), block));
    loaded_exists_ = exists;
  }

  __device__ void advance() { now_ = next_; }

  template <class Multiply>
  __device__ __forceinline__ void add(mfma::Sums& sums, int repeat, Multiply multiply) const {
    sums += multiply(mfma::Sums{}) * now_[repeat];
    // Or the compiler would put these additions off, and hold the terms in registers.
    asm volatile("" : "+v"(sums));
  }

 private:
  using Global = const __attribute__((address_space(1))) float;

  unsigned line_;
  Global* of_a_;
  int64_t stride_;
  uint32_t last_block_;
  bool loaded_exists_ = false;
  float of_b_, loaded_ = 0, loaded_of_b_ = 0;
  Vector<float, kRepeats> next_, now_;
};

template <class Input>
__device__ __forceinline__ void multiply(const Tile& tile, Accumulators& accumulators) {
#pragma nounroll
  for (int first_k = 0; first_k < tile.k; first_k += kChunkK) {
    const Thread thread;
    const Params& given = params();
    const int k = min(tile.k - first_k, kChunkK);
    const Product<Loader<Input, kTileM, true>, Loader<Input, kTileN, true>> product{
        {thread, given.a.of<const Input>(tile).from(0, first_k), consecutive(tile.row, tile.m)},
        {thread, given.b.of<const Input>(tile).from(first_k, 0).transposed(), given.columns(tile)},
        k};
    accumulate(thread, lds<kTileM>(), product, tile.m, accumulators,
               BlockScaling<Input>(thread, given, tile, first_k, k));
  }
}

// gfx950's matrix cores read only OCP's format, and gfx90a's read none.
template <class Input>
constexpr bool is_served(unsigned architecture) {
  return architecture == 0x942 || (architecture == 0x950 && std::is_same_v<Input, e4m3>);
}

template <class Input, bool kIsActivated>
__global__ void __launch_bounds__(kThreads) gemm_kernel(Params) {
#if defined(__gfx942__) || defined(__gfx950__)
  if constexpr (is_served<Input>(mfma::kIsCdna4 ? 0x950 : 0x942)) {
    for_each_tile(reread_scheduler, [](const Tile& tile) {
      Accumulators accumulators;
      clear(accumulators);
      multiply<Input>(tile, accumulators);
      const Params& given = params();
      if constexpr (!kIsActivated) {
        store<Input>(given.output, given.scales, tile, accumulators, lds<kTileM>());
      } else if (given.scales.output_is_f16) {
        ActivationEpilogue<Input, f16>::store(lds<kTileM>(), tile, accumulators);
      } else {
        ActivationEpilogue<Input, bf16>::store(lds<kTileM>(), tile, accumulators);
      }
    });
  }
#endif
}

template <class Input, bool kIsActivated>
Kernel instance(unsigned architecture) {
  Kernel kernel = describe<Input>(architecture, kTileM, kIsActivated ? "_activated" : "");
  kernel.inputs = scaled_formats(kDtypeOf<Input>, {Scaling::kBlock});
  kernel.features =
      GMM_TAKES_RAGGED_ROWS | GMM_TAKES_OPERAND_LISTS | GMM_TAKES_BIAS | GMM_TAKES_NARROW_SCALES;
  kernel.a.layout = GMM_ROW_MAJOR;
  kernel.b.layout = GMM_COLUMN_MAJOR;
  if constexpr (kIsActivated) {
    kernel.operation = GMM_ACTIVATED_GEMM;
    kernel.outputs = kDtypeSet<Input>;
    kernel.d = {.layout = GMM_ROW_MAJOR, .contiguous_multiple = GMM_BLOCK};
  } else {
    kernel.outputs = kDtypeSet<bf16, f16, f32>;
    kernel.features |= kLinearEpilogue;
    // ck_tile's kernels take these scales in the format that the matrix cores read.
    if (architecture == 0x942 && std::is_same_v<Input, e4m3>) {
      kernel.inputs = scaled_formats(GMM_E4M3, {Scaling::kBlock, Scaling::kTensor, Scaling::kRow});
      kernel.features |= kAnyColumnScales;
    }
  }
  kernel.launch = [](const Job& job) { launch(job, gemm_kernel<Input, kIsActivated>); };
  kernel.preload = [] { preload(gemm_kernel<Input, kIsActivated>); };
  return kernel;
}

template <class Input>
std::vector<Kernel> kernels(unsigned architecture) {
  if (!is_served<Input>(architecture)) return {};
  return {instance<Input, false>(architecture), instance<Input, true>(architecture)};
}

const Registration registrations[] = {
    Registration({.order = 21, .interpreted = {0x942}, .kernels = kernels<e4m3_fnuz>}),
    Registration({.order = 22, .interpreted = {0x942, 0x950}, .kernels = kernels<e4m3>})};

}  // namespace groupmm::pipelined::fp8
