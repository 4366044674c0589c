// The host side of the Blackwell kernels: one launch fills their table of groups, and the next is
// CUTLASS's own.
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

// Only the leading dimension of a CuTe stride is dynamic, and it is all that the type holds.
template <class Data, class Stride>
void point(Data*& data, Stride*& strides, const GroupTable::Arrays& arrays) {
  static_assert(sizeof(Stride) == sizeof *arrays.leading_dimensions);
  data = static_cast<Data*>(static_cast<void*>(arrays.data));
  strides = reinterpret_cast<Stride*>(arrays.leading_dimensions);
}

template <class Gemm>
typename Gemm::Arguments arguments(const gmm_launch& launch, const GroupTable& table) {
  const gmm_gemm& gemm = launch.work.gemm;
  typename Gemm::Arguments given{};
  given.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  // With no shapes on the host, the grid has a CTA for each SM.
  given.problem_shape = {int(gemm.groups), table.shapes, nullptr};
  // With fewer SMs than a GPC has, CUTLASS would make a grid that splits a cluster.
  constexpr int kCluster = cute::size(typename Gemm::ClusterShape{});
  given.hw_info.sm_count = launch.sms / kCluster * kCluster;
  point(given.mainloop.ptr_A, given.mainloop.dA, table.a);
  point(given.mainloop.ptr_B, given.mainloop.dB, table.b);
  point(given.epilogue.ptr_D, given.epilogue.dD, table.d);
  if (gemm.epilogue.accumulate) point(given.epilogue.ptr_C, given.epilogue.dC, table.d);
  given.epilogue.thread.alpha = gemm.epilogue.alpha;
  given.epilogue.thread.beta = gemm.epilogue.accumulate ? 1 : 0;
  return given;
}

// The kernel derives each group's tensor map from this one, and any group may be small. One f32
// tile already has 128 KiB, so even a fixed driver may have set the bit (see small_tensors.h).
template <class Copy>
void patch(const Copy& copy) {
  patch_small_tensor(const_cast<CUtensorMap&>(*copy.get_tma_descriptor()), 0);
}

inline size_t table_offset(const gmm_launch& launch) {
  constexpr size_t kAlignment = GMM_WORKSPACE_ALIGNMENT;
  return round_up(Setup::workspace_bytes(launch), kAlignment);
}

// `Gemm` is CUTLASS's kernel.
template <class Gemm>
size_t workspace_bytes(const gmm_launch& launch) {
  return table_offset(launch) + GroupTable::bytes(launch.work.gemm.groups) +
         Gemm::get_workspace_size(arguments<Gemm>(launch, {}));
}

template <class Gemm>
void preload() {
  groupmm::preload(cutlass::device_kernel<Gemm>);
  preload_table();
}

template <class Gemm>
void launch(const Job& job) {
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<Gemm>;
  // CUTLASS then asks the driver for an encoder of the runtime's version, and ignores a refusal.
  if (CUDART_VERSION < 13000 && driver().version < CUDART_VERSION) {
    throw std::runtime_error("the driver is older than the CUDA that built this kernel; update it");
  }
  const unsigned groups = job.gemm().groups;
  char* const memory = static_cast<char*>(job.launch.workspace) + table_offset(job.launch);
  const GroupTable table = fill_table(job, memory, std::is_same_v<typename Gemm::ElementD, f32>);
  if (groups == 0) return;  // CUTLASS's scheduler always reads a first shape.

  preload<Gemm>();  // The adapter would lose the cause of a failure, such as lack of memory.
  Adapter adapter;
  check(adapter.initialize(arguments<Gemm>(job.launch, table), memory + GroupTable::bytes(groups),
                           job.stream()),
        "preparing CUTLASS's kernel");
  typename Gemm::Params params = adapter.params();
  patch(params.mainloop.tma_load_a);
  patch(params.mainloop.tma_load_b);
  patch(params.epilogue.tma_load_c);
  patch(params.epilogue.tma_store_d);
  // It reads the shapes before its PDL wait, so it must be launched without PDL.
  check(Adapter::run(params, job.stream(), nullptr, /*launch_with_pdl=*/false),
        "launching CUTLASS's kernel");
}

template <class Input, Layouts kLayouts, bool kWritesF32, int kSms>
Kernel instance(const char* layouts) {
  using Chosen = Collective<Input, kLayouts, kWritesF32, kSms>;
  const gmm_shape tile{128 * kSms, 256, 64};
  const std::string name = "sm100_" + name_of<Input>() + "_" + layouts + "_" + name_of(tile) + "_" +
                           std::to_string(kSms) + (kWritesF32 ? "sm_to_f32" : "sm");
  // NVIDIA's figure, which is twice Hopper's.
  Kernel kernel = describe_gemm<Input>(name, tile, /*macs_per_cycle=*/4096);
  kernel.outputs = kDtypeSet<typename Chosen::Output>;
  kernel.features = kAllForms | GMM_TAKES_OPERAND_LISTS | GMM_TAKES_ALPHA;
  if (kWritesF32) kernel.features |= GMM_TAKES_ACCUMULATE | GMM_TAKES_SPLIT_K;
  kernel.is_tuned = true;
  kernel.alignment_bytes = 16;
  kernel.a.layout = kLayouts == Layouts::cr ? GMM_COLUMN_MAJOR : GMM_ROW_MAJOR;
  kernel.b.layout = kLayouts == Layouts::rc ? GMM_COLUMN_MAJOR : GMM_ROW_MAJOR;
  kernel.d.layout = GMM_ROW_MAJOR;
  kernel.a.contiguous_multiple = kernel.b.contiguous_multiple = kernel.d.contiguous_multiple = 8;
  kernel.sms_per_tile = kSms;
  kernel.launch = launch<typename Chosen::Kernel>;
  kernel.preload = preload<typename Chosen::Kernel>;
  kernel.workspace_bytes = workspace_bytes<typename Chosen::Kernel>;
  return kernel;
}

// A linear layer's forward pass, its input gradient, and its weight gradient in two output types.
template <class Input, int kSms>
std::vector<Kernel> kernels(unsigned /*architecture*/) {
  return {instance<Input, Layouts::rc, /*kWritesF32=*/false, kSms>("rc"),
          instance<Input, Layouts::rr, /*kWritesF32=*/false, kSms>("rr"),
          instance<Input, Layouts::cr, /*kWritesF32=*/false, kSms>("cr"),
          instance<Input, Layouts::cr, /*kWritesF32=*/true, kSms>("cr")};
}

}  // namespace groupmm::sm100
