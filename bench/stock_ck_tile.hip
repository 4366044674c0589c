// ck_tile's persistent GroupedGemmKernel as it ships, for each tuned kernel, in bf16 or FP8.
// disassembly.py compares our main loops with these. They are never run.
#include <hip/hip_runtime.h>

// ck_tile comes before numbers.cuh, so that of our changes to it only the type of bf16 applies.
#define CK_TILE_USE_LLVM_BUILTIN_BF16 1
#include <ck_tile/core.hpp>
#include <ck_tile/ops/epilogue.hpp>
#include <ck_tile/ops/gemm.hpp>

namespace ck_tile {
template <bool kScalar>
__device__ index_t unused_warp_id(bool_constant<kScalar>);
}
#define get_warp_id unused_warp_id

#include "cdna/pipeline.cuh"

namespace groupmm::cdna {

template <class Config, class P = PipelineTypes<Config>>
using StockKernel = ck::GroupedGemmKernel<
    typename P::Partitioner, typename P::Pipeline,
    ck::CShuffleEpilogue<ck::CShuffleEpilogueProblem<
        typename P::Input, typename P::Input, ck::tuple<>, float, bf16, ck::tuple<>, RowMajor,
        ck::element_wise::PassThrough, Config::kBlockM, Config::kBlockN, P::Waves::kWavesM,
        P::Waves::kWavesN, kMfmaSize, kMfmaSize, wave_tile_k<typename P::Input>(), false,
        ck::memory_operation_enum::set>>>;

using Table = const __attribute__((address_space(4))) void*;

template <class Config>
__global__ void __launch_bounds__(kThreads, Config::kCtasPerCu)
    stock_kernel(Table table, int groups) {
  if constexpr (wave_tile_k<typename Config::Input>() > 0) StockKernel<Config>{}(table, groups);
}

template <class Config, class>
Kernel instance(unsigned, unsigned) {
  (void)&stock_kernel<Config>;  // which instantiates it
  return {};
}

template std::vector<Kernel> kernels<bf16>(unsigned);
template std::vector<Kernel> fp8_kernels<e4m3>(unsigned);

}  // namespace groupmm::cdna
