// CUTLASS's grouped GEMM for one configuration, built as in its Blackwell example.
//
// With GROUPMM_SM100_STAND_IN it is Hopper's instead, so that the code around it can be tested
// there.
#pragma once

#include <cutlass/cutlass.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

// CuTe makes an omitted initialiser an error in all the code that follows it.
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

#include "registry.cuh"

namespace groupmm::sm100 {

namespace gemm = cutlass::gemm;
namespace epilogue = cutlass::epilogue;

// Those of A and B: r is row-major and c column-major.
enum class Layouts { rc, rr, cr };

template <int kSms>
struct Schedule {
#ifdef GROUPMM_SM100_STAND_IN
  using Architecture = cutlass::arch::Sm90;
  using Tile = cute::Shape<cute::_128, cute::_256, cute::_64>;  // of one CTA
  using Mainloop = gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
  using Epilogue = epilogue::PtrArrayTmaWarpSpecializedCooperative;
#else
  using Architecture = cutlass::arch::Sm100;
  using Tile = cute::Shape<cute::Int<128 * kSms>, cute::_256, cute::_64>;  // of one MMA
  using Mainloop = std::conditional_t<kSms == 1, gemm::KernelPtrArrayTmaWarpSpecialized1SmSm100,
                                      gemm::KernelPtrArrayTmaWarpSpecialized2SmSm100>;
  using Epilogue = std::conditional_t<kSms == 1, epilogue::PtrArrayTmaWarpSpecialized1Sm,
                                      epilogue::PtrArrayTmaWarpSpecialized2Sm>;
#endif
  using Cluster = cute::Shape<cute::Int<kSms>, cute::_1, cute::_1>;
};

template <class Input, Layouts kLayouts, bool kWritesF32, int kSms>
struct Collective {
  using Chosen = Schedule<kSms>;
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;
  using LayoutA = std::conditional_t<kLayouts == Layouts::cr, ColumnMajor, RowMajor>;
  using LayoutB = std::conditional_t<kLayouts == Layouts::rc, ColumnMajor, RowMajor>;
  using Output = std::conditional_t<kWritesF32, f32, Input>;
  // With no C operand to load, more stages fit.
  using OldOutput = std::conditional_t<kWritesF32, f32, void>;
  static constexpr int kInputVector = 16 / sizeof(Input), kOutputVector = 16 / sizeof(Output);

  // A pointer to a layout means one stride for each group.
  using Epilogue = typename epilogue::collective::CollectiveBuilder<
      typename Chosen::Architecture, cutlass::arch::OpClassTensorOp, typename Chosen::Tile,
      typename Chosen::Cluster, epilogue::collective::EpilogueTileAuto, f32, f32, OldOutput,
      RowMajor*, kOutputVector, Output, RowMajor*, kOutputVector, typename Chosen::Epilogue,
      epilogue::fusion::LinearCombination<Output, f32>>::CollectiveOp;

  using Mainloop = typename gemm::collective::CollectiveBuilder<
      typename Chosen::Architecture, cutlass::arch::OpClassTensorOp, Input, LayoutA*, kInputVector,
      Input, LayoutB*, kInputVector, f32, typename Chosen::Tile, typename Chosen::Cluster,
      gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>,
      typename Chosen::Mainloop>::CollectiveOp;

  using Kernel = gemm::kernel::GemmUniversal<gemm::GroupProblemShape<cute::Shape<int, int, int>>,
                                             Mainloop, Epilogue>;
};

}  // namespace groupmm::sm100
