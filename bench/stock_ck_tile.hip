// ck_tile's persistent GroupedGemmKernel as it ships, with each tile of kernels.def in bf16.
// disassembly.py compares our main loops with these. They are never run.
#include <hip/hip_runtime.h>

#include "kernels.cuh"  // first: it configures ck_tile

#include <ck_tile/ops/epilogue.hpp>

#include "cdna/parts.cuh"

namespace groupmm::cdna {

template <class Row, class P = Parts<Row>>
using StockKernel = ck::GroupedGemmKernel<
    typename P::Partitioner, typename P::Pipeline,
    ck::CShuffleEpilogue<ck::CShuffleEpilogueProblem<
        bf16, bf16, ck::tuple<>, float, bf16, ck::tuple<>, RowMajor, ck::element_wise::PassThrough,
        Row::kRows, Row::kCols, P::Waves::kWavesDown, P::Waves::kWavesAcross, kBlockSide,
        kBlockSide, 16, false, ck::memory_operation_enum::set>>>;

using Table = const __attribute__((address_space(4))) void*;

template <class Row>
__global__ void __launch_bounds__(kThreads, Row::kBlocksPerCu)
    stock_kernel(Table table, int groups) {
  StockKernel<Row>{}(table, groups);
}

#define GROUPMM_CDNA(layouts, m, n, k, padded, blocks, rate) \
  template __global__ void                                   \
  stock_kernel<CdnaGemm<bf16, Layouts::layouts, m, n, k, padded, blocks>>(Table, int);
#define GROUPMM_GENERAL(...)
#define GROUPMM_COLUMN_SUMS(...)
#include "kernels.def"

}  // namespace groupmm::cdna
