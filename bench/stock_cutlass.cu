// CUTLASS's sm80 grouped GEMM as it ships, in the two configurations that releases of
// `grouped_gemm` have used. Only stock_cutlass.py builds it.
#include <cutlass/gemm/device/gemm_grouped.h>
#include <cutlass/gemm/kernel/default_gemm_grouped.h>

namespace {

using bf16 = cutlass::bfloat16_t;
using cutlass::ComplexTransform;
using cutlass::gemm::GemmShape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

template <class LayoutA, class LayoutB, int kBlockN, int kBlockK, int kStages>
using Gemm = cutlass::gemm::device::GemmGrouped<typename cutlass::gemm::kernel::DefaultGemmGrouped<
    bf16, LayoutA, ComplexTransform::kNone, 8, bf16, LayoutB, ComplexTransform::kNone, 8, bf16,
    RowMajor, float, cutlass::arch::OpClassTensorOp, cutlass::arch::Sm80,
    GemmShape<128, kBlockN, kBlockK>, GemmShape<64, 64, kBlockK>, GemmShape<16, 8, 16>,
    cutlass::epilogue::thread::LinearCombination<bf16, 8, float, float>,
    cutlass::gemm::threadblock::GemmBatchedIdentityThreadblockSwizzle, kStages>::GemmKernel>;

// On the device. `columns` has a row for each of a, b and d's addresses, and then their strides.
struct Tables {
  int groups;
  cutlass::gemm::GemmCoord* shapes;
  int64_t* columns;
};

template <class Chosen>
bool launch(const Tables& tables, cudaStream_t stream) {
  const auto addresses = [&](int i) {
    return reinterpret_cast<bf16**>(tables.columns + i * tables.groups);
  };
  const auto strides = [&](int i) { return tables.columns + (3 + i) * tables.groups; };
  static const int blocks = Chosen::sufficient();
  const typename Chosen::Arguments arguments(tables.shapes, tables.groups, blocks, {1.f, 0.f},
                                             addresses(0), addresses(1), addresses(2), addresses(2),
                                             strides(0), strides(1), strides(2), strides(2));
  return Chosen{}(arguments, nullptr, stream) == cutlass::Status::kSuccess;
}

template <class LayoutA, class LayoutB>
bool launch(bool is_large, const Tables& tables, cudaStream_t stream) {
  return is_large ? launch<Gemm<LayoutA, LayoutB, 256, 64, 3>>(tables, stream)
                  : launch<Gemm<LayoutA, LayoutB, 128, 32, 4>>(tables, stream);
}

}  // namespace

extern "C" bool stock_grouped_gemm(bool is_large, bool a_by_columns, bool b_by_columns, int groups,
                                   cutlass::gemm::GemmCoord* shapes, int64_t* columns,
                                   cudaStream_t stream) {
  const Tables tables{groups, shapes, columns};
  if (a_by_columns) return launch<ColumnMajor, RowMajor>(is_large, tables, stream);
  return b_by_columns ? launch<RowMajor, ColumnMajor>(is_large, tables, stream)
                      : launch<RowMajor, RowMajor>(is_large, tables, stream);
}
