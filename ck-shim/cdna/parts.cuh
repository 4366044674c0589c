// The parts of ck_tile that a row of `kernels.def` names, as others configure them on MI300X.
#pragma once

#include "../kernels.cuh"  // first: it configures ck_tile

#include <ck_tile/ops/gemm.hpp>

#include "../epilogue.cuh"

namespace groupmm::cdna {

namespace ck = ck_tile;
using RowMajor = ck::tensor_layout::gemm::RowMajor;
using ColumnMajor = ck::tensor_layout::gemm::ColumnMajor;

// The depth that a wave multiplies at a time, or 0 if the matrix cores do not take the type.
template <class Input>
inline constexpr int kWaveDepth = 16;
template <>
inline constexpr int kWaveDepth<native_fp8> =
#if defined(__gfx950__)
    64;  // its shallower FP8 instruction has half the rate
#elif defined(__gfx942__)
    32;  // two instructions, so that a lane reads 16 bytes of LDS at once
#else
    0;
#endif

template <class Config>
struct Parts {
  using Input = typename Config::Input;
  using Waves = WaveGrid<Config::kBlockM, Config::kBlockN>;
  using Shape = ck::TileGemmShape<ck::sequence<Config::kBlockM, Config::kBlockN, Config::kBlockK>,
                                  ck::sequence<Waves::kWavesDown, Waves::kWavesAcross, 1>,
                                  ck::sequence<kBlockSide, kBlockSide, kWaveDepth<Input>>>;
  // Rows and columns need no padding: what is loaded past them meets only sums that are not stored.
  using Traits = ck::PersistentTileGemmUniversalTraits<
      false, false, Config::kIsPadded, false,
      std::conditional_t<Config::kAAlongDepth, RowMajor, ColumnMajor>,
      std::conditional_t<Config::kBAlongDepth, ColumnMajor, RowMajor>, RowMajor>;
  using Problem = ck::UniversalGemmPipelineProblem<Input, Input, float, Shape, Traits,
                                                   ck::GemmPipelineScheduler::Intrawave>;
  using Partitioner = ck::GemmSpatiallyLocalTilePartitioner<Shape, 8, 4>;
  using Pipeline = ck::GemmPipelineAgBgCrCompV3<Problem>;
};

}  // namespace groupmm::cdna
