// The table of kernels, and the families that every vendor has.
#pragma once

#include <vector>

#include "fp8.cuh"
#include "setup.cuh"

namespace groupmm {

template <class T>
constexpr gmm_dtype kDtypeOf = std::is_same_v<T, bf16>        ? GMM_BF16
                               : std::is_same_v<T, f16>       ? GMM_F16
                               : std::is_same_v<T, e4m3>      ? GMM_E4M3
                               : std::is_same_v<T, e4m3_fnuz> ? GMM_E4M3_FNUZ
                                                              : GMM_F32;

template <class Input>
gmm_kernel describe_product(const char* name, gmm_shape tile, unsigned macs_per_cycle) {
  gmm_kernel kernel{};
  kernel.name = name;
  kernel.operation = GMM_PRODUCT;
  kernel.input = kDtypeOf<Input>;
  kernel.tile_m = tile.m;
  kernel.tile_n = tile.n;
  kernel.tile_k = tile.k;
  kernel.row_overhead = 88;  // for the weights that it loads
  kernel.sms_per_tile = 1;
  kernel.macs_per_cycle = macs_per_cycle;
  return kernel;
}

// A tile has one block row, and so many columns.
template <class Input>
gmm_kernel describe_sparse(const char* name, int cols, unsigned macs_per_cycle) {
  gmm_kernel kernel = describe_product<Input>(name, {128, cols, 16}, macs_per_cycle);
  kernel.operation = GMM_SPARSE_PRODUCT;
  return kernel;
}

// A warp multiplies `kBlockM` x `kBlockN` sums, and loads `kSteps` steps of depth before it waits.
template <class Input_, int kBlockM_, int kBlockN_, int kSteps_, int kWarps_, int kCtasPerSm_>
struct SmallMGemm {
  using Input = Input_;
  static constexpr int kBlockM = kBlockM_, kBlockN = kBlockN_, kSteps = kSteps_;
  static constexpr int kWarps = kWarps_, kCtasPerSm = kCtasPerSm_;
  static constexpr int kStepDepth = 64 / sizeof(Input);
  static void launch(const Job& job);
  static void preload();

  // Any instance takes any strides, but is fast only with those that a tuned row asks for.
  static gmm_kernel describe(const char* name, unsigned rate, bool is_tuned) {
    const gmm_shape tile{kBlockM, kBlockN, kSteps * kStepDepth};
    gmm_kernel kernel = describe_product<Input>(name, tile, is_tuned ? rate : rate / 8);
    kernel.is_for_segments = kernel.trims_rows = kernel.lacks_bias = true;
    if (is_tuned) {
      kernel.tuned = true;
      kernel.alignment_bytes = 16;
      kernel.a = {GMM_ROW_MAJOR, 16 / sizeof(Input)};
      kernel.b = {GMM_STRIDED, 16 / sizeof(Input)};
    }
    return kernel;
  }
};

void copy_strided(const gmm_strided_copy& copy, Stream stream);
void preload_copy();

struct Launcher {
  void (*launch)(const Job&);
  void (*preload)();
  size_t (*workspace_bytes)(const gmm_launch&) = Setup::workspace_bytes;
};

// What the file of a `GROUPMM_FAMILY` row gives for each of its kernels.
struct Listing {
  gmm_kernel kernel;
  Launcher launcher;
};

// One entry for each kernel of `kernels.def` and each architecture that it was built for.
struct KernelTable {
  std::vector<gmm_kernel> descriptors;
  std::vector<Launcher> launchers;
};

KernelTable list_kernels();

inline const KernelTable& kernel_table() {
  // Never destroyed: other threads may still launch while the process exits.
  static const KernelTable& table = *new KernelTable(list_kernels());
  return table;
}

}  // namespace groupmm
