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
  for (const unsigned built : kBuiltArchitectures) add<Family>(table, kernel, built / 10);
}

template <class Input>
void add_sm90(KernelTable& table, const char* name, int rows) {
  if constexpr (is_built(90)) {
    using Family = Sm90Gemm<Input>;
    gmm_kernel kernel =
        describe_product<Input>(name, {rows, Family::kTileCols, Family::kTileDepth}, 2048);
    kernel.tuned = kernel.trims_rows = true;
    kernel.alignment_bytes = 16;
    kernel.sms_per_tile = Family::kClusterSize;
    add<Family>(table, kernel, 90);
  }
}

template <class Math, class Input, int kDepth>
void add_general(KernelTable& table, const char* name, unsigned rate) {
  using Family = GeneralGemm<Math, Input, kDepth>;
  gmm_kernel kernel =
      describe_product<Input>(name, {Family::kTileSize, Family::kTileSize, kDepth}, rate);
  kernel.uses_tf32 = std::is_same_v<Math, tf32>;
  add_portable<Family>(table, kernel);
}

}  // namespace

KernelTable list_kernels() {
  KernelTable table;
#define GROUPMM_SM90(type, rows) add_sm90<type>(table, "sm90_" #type "_" #rows "x256x64", rows);
#define GROUPMM_GENERAL(math, input, depth, rate) \
  add_general<math, input, depth>(table, "general_" #math "_128x128x" #depth, rate);
#define GROUPMM_COLUMN_SUMS(type) \
  add_portable<ColumnSums<type>>(table, ColumnSums<type>::describe("column_sums_" #type));
#include "kernels.def"
  return table;
}

}  // namespace groupmm
