#include "kernels.cuh"

#include <cstdio>

namespace groupmm {
namespace {

// nvcc lists what this file is built for, as 800 for sm80.
constexpr unsigned kBuiltArchitectures[] = {__CUDA_ARCH_LIST__};

constexpr bool is_built(unsigned architecture) {
  for (const unsigned built : kBuiltArchitectures) {
    if (built / 10 == architecture) return true;
  }
  return false;
}

template <class T>
constexpr gmm_dtype kDtype = std::is_same_v<T, bf16>  ? GMM_BF16
                             : std::is_same_v<T, f16> ? GMM_F16
                                                      : GMM_F32;

template <class Family>
void add(KernelTable& table, gmm_kernel kernel, unsigned architecture) {
  static char names[256][8];
  std::snprintf(names[architecture], sizeof names[0], "sm%u", architecture);
  kernel.architecture = names[architecture];
  kernel.support = architecture == 90 ? GMM_RUN_ON_HARDWARE : GMM_ONLY_COMPILED;
  // Machine code runs on later minor versions too, up to one that has its own.
  kernel.first_architecture_id = kernel.last_architecture_id = architecture;
  while (architecture != 90 && kernel.last_architecture_id % 10 < 9 &&
         !is_built(kernel.last_architecture_id + 1)) {
    ++kernel.last_architecture_id;
  }
  table.descriptors.push_back(kernel);
  table.launchers.push_back({Family::launch, Family::preload});
}

template <class Family>
void add_portable(KernelTable& table, gmm_kernel kernel) {
  kernel.sms_per_tile = 1;
  for (const unsigned built : kBuiltArchitectures) add<Family>(table, kernel, built / 10);
}

template <class Input>
void add_sm90(KernelTable& table, const char* name, unsigned rows) {
  if constexpr (is_built(90)) {
    using Family = Sm90Gemm<Input>;
    gmm_kernel kernel{name};
    kernel.operation = GMM_PRODUCT;
    kernel.input = kDtype<Input>;
    kernel.tuned = true;
    kernel.alignment_bytes = 16;
    kernel.tile_m = rows;
    kernel.tile_n = Family::kTileCols;
    kernel.tile_k = Family::kTileDepth;
    kernel.sms_per_tile = Family::kClusterSize;
    kernel.macs_per_cycle = 2048;
    add<Family>(table, kernel, 90);
  }
}

template <class Math, class Input, int kDepth>
void add_general(KernelTable& table, const char* name, unsigned rate) {
  using Family = GeneralGemm<Math, Input, kDepth>;
  gmm_kernel kernel{name};
  kernel.operation = GMM_PRODUCT;
  kernel.input = kDtype<Input>;
  kernel.uses_tf32 = std::is_same_v<Math, tf32>;
  kernel.tile_m = kernel.tile_n = Family::kTileSize;
  kernel.tile_k = kDepth;
  kernel.macs_per_cycle = rate;
  add_portable<Family>(table, kernel);
}

template <class Input>
void add_column_sums(KernelTable& table, const char* name) {
  gmm_kernel kernel{name};
  kernel.operation = GMM_COLUMN_SUMS;
  kernel.input = kDtype<Input>;
  kernel.tile_m = kernel.tile_k = kernel.macs_per_cycle = 1;
  kernel.tile_n = ColumnSums<Input>::kTileCols;
  add_portable<ColumnSums<Input>>(table, kernel);
}

KernelTable list_kernels() {
  KernelTable table;
#define GROUPMM_SM90(type, rows) add_sm90<type>(table, "sm90_" #type "_" #rows "x256x64", rows);
#define GROUPMM_GENERAL(math, input, depth, rate) \
  add_general<math, input, depth>(table, "general_" #math "_128x128x" #depth, rate);
#define GROUPMM_COLUMN_SUMS(type) add_column_sums<type>(table, "column_sums_" #type);
#include "kernels.def"
  return table;
}

}  // namespace

const KernelTable& kernel_table() {
  // Never destroyed: other threads may still launch while the process exits.
  static const KernelTable& table = *new KernelTable(list_kernels());
  return table;
}

}  // namespace groupmm
