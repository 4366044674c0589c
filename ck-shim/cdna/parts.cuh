// The parts of ck_tile that a row of `kernels.def` names, as others configure them on MI300X.
#pragma once

#include "../kernels.cuh"  // first: it configures ck_tile

#include <ck_tile/ops/gemm.hpp>

#include "../epilogue.cuh"

namespace groupmm::cdna {

namespace ck = ck_tile;
using RowMajor = ck::tensor_layout::gemm::RowMajor;
using ColumnMajor = ck::tensor_layout::gemm::ColumnMajor;

template <class Row>
struct Parts {
  using Input = typename Row::Input;
  using Waves = WaveGrid<Row::kRows, Row::kCols>;
  using Shape = ck::TileGemmShape<ck::sequence<Row::kRows, Row::kCols, Row::kDepth>,
                                  ck::sequence<Waves::kWavesDown, Waves::kWavesAcross, 1>,
                                  ck::sequence<kBlockSide, kBlockSide, 16>>;
  // Rows and columns need no padding: what is loaded past them meets only sums that are not stored.
  using Traits = ck::PersistentTileGemmUniversalTraits<
      false, false, Row::kIsPadded, false,
      std::conditional_t<Row::kAAlongDepth, RowMajor, ColumnMajor>,
      std::conditional_t<Row::kBAlongDepth, ColumnMajor, RowMajor>, RowMajor>;
  using Problem = ck::UniversalGemmPipelineProblem<Input, Input, float, Shape, Traits,
                                                   ck::GemmPipelineScheduler::Intrawave>;
  using Partitioner = ck::GemmSpatiallyLocalTilePartitioner<Shape, 8, 4>;
  using Pipeline = ck::GemmPipelineAgBgCrCompV3<Problem>;
};

}  // namespace groupmm::cdna
