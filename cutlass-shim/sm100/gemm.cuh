// The host's side of the Blackwell kernels: a launch that fills their table, and then CUTLASS's
// own.
#pragma once

#include "collective.cuh"  // first: the adapter needs the kernels

#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include "../small_tensors.h"
#include "table.cuh"

namespace groupmm::sm100 {

inline void check(cutlass::Status status, const char* doing) {
  if (status == cutlass::Status::kSuccess) return;
  throw std::runtime_error(std::string(doing) + ": " + cutlass::cutlassGetStatusString(status));
}

// Only one of a CuTe stride's numbers is not a constant, and it is all that the type holds.
template <class Data, class Stride>
void point(Data*& data, Stride*& strides, const GroupTable::Column& column) {
  static_assert(sizeof(Stride) == sizeof *column.line_strides);
  data = static_cast<Data*>(static_cast<void*>(column.data));
  strides = reinterpret_cast<Stride*>(column.line_strides);
}

template <class Kernel>
typename Kernel::Arguments arguments(const gmm_launch& launch, const GroupTable& table) {
  typename Kernel::Arguments given{};
  given.mode = gemm::GemmUniversalMode::kGrouped;
  // With no shapes on the host, the grid has a block for each SM.
  given.problem_shape = {int(launch.groups), table.shapes, nullptr};
  // With fewer SMs than a GPC has, CUTLASS would make a grid that splits a cluster.
  constexpr int kCluster = cute::size(typename Kernel::ClusterShape{});
  given.hw_info.sm_count = launch.sms / kCluster * kCluster;
  point(given.mainloop.ptr_A, given.mainloop.dA, table.a);
  point(given.mainloop.ptr_B, given.mainloop.dB, table.b);
  point(given.epilogue.ptr_D, given.epilogue.dD, table.d);
  if (launch.accumulate) point(given.epilogue.ptr_C, given.epilogue.dC, table.d);
  given.epilogue.thread.alpha = launch.alpha;
  given.epilogue.thread.beta = launch.accumulate ? 1 : 0;
  return given;
}

// The kernel makes each group's tensor map from this one, and any group may be small. An f32 tile
// alone has 128 KiB, so even a mended driver may have set the bit.
template <class Copy>
void mend(const Copy& copy) {
  patch_small_tensor(const_cast<CUtensorMap&>(*copy.get_tma_descriptor()), 0);
}

inline size_t table_offset(const gmm_launch& launch) {
  constexpr size_t kAlignment = GMM_WORKSPACE_ALIGNMENT;
  return round_up(Setup::workspace_bytes(launch), kAlignment);
}

}  // namespace groupmm::sm100

namespace groupmm {

template <class Input, Layouts kLayouts, bool kWritesF32, int kSms>
size_t Sm100Gemm<Input, kLayouts, kWritesF32, kSms>::workspace_bytes(const gmm_launch& launch) {
  using namespace sm100;
  using Kernel = typename Collective<Input, kLayouts, kWritesF32, kSms>::Kernel;
  return table_offset(launch) + GroupTable::bytes(launch.groups) +
         Kernel::get_workspace_size(arguments<Kernel>(launch, {}));
}

template <class Input, Layouts kLayouts, bool kWritesF32, int kSms>
void Sm100Gemm<Input, kLayouts, kWritesF32, kSms>::launch(const Job& job) {
  using Kernel = typename sm100::Collective<Input, kLayouts, kWritesF32, kSms>::Kernel;
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  // CUTLASS then asks the driver for an encoder of the runtime's version, and ignores a refusal.
  if (CUDART_VERSION < 13000 && driver().version < CUDART_VERSION) {
    throw std::runtime_error("the driver is older than the CUDA that built this kernel; update it");
  }
  const gmm_launch& launch = job.launch;
  char* const memory = static_cast<char*>(launch.workspace) + sm100::table_offset(launch);
  const sm100::GroupTable table = sm100::fill_table(job, memory);
  if (launch.groups == 0) return;  // its scheduler always reads a first shape

  preload();  // the adapter would lose the cause of a failure, such as lack of memory
  Adapter adapter;
  sm100::check(adapter.initialize(sm100::arguments<Kernel>(launch, table),
                                  memory + sm100::GroupTable::bytes(launch.groups), job.stream()),
               "preparing CUTLASS's kernel");
  typename Kernel::Params params = adapter.params();
  sm100::mend(params.mainloop.tma_load_a);
  sm100::mend(params.mainloop.tma_load_b);
  sm100::mend(params.epilogue.tma_load_c);
  sm100::mend(params.epilogue.tma_store_d);
  // It reads the shapes before it waits for an earlier kernel, so it must not start early.
  sm100::check(Adapter::run(params, job.stream(), nullptr, /*launch_with_pdl=*/false),
               "launching CUTLASS's kernel");
}

template <class Input, Layouts kLayouts, bool kWritesF32, int kSms>
void Sm100Gemm<Input, kLayouts, kWritesF32, kSms>::preload() {
  using Kernel = typename sm100::Collective<Input, kLayouts, kWritesF32, kSms>::Kernel;
  groupmm::preload(cutlass::device_kernel<Kernel>);
  sm100::preload_table();
}

// The file that includes this one names the type and the number of SMs.
#define GROUPMM_SM100(layouts, writes_f32) \
  template struct Sm100Gemm<GROUPMM_INPUT, Layouts::layouts, writes_f32, GROUPMM_SMS>;
#include "../kernels.def"

}  // namespace groupmm
