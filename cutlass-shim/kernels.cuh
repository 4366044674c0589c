// The kernel families that `kernels.def` names. Each is instantiated in a file of its own.
#pragma once

#include <vector>

#include "launch.cuh"
#include "operand.cuh"

namespace groupmm {

template <class Input>
struct Sm90Gemm {
  static constexpr int kTileCols = 256, kTileDepth = 64, kClusterSize = 2;
  static void launch(const Job& job);
  static void preload();
};

template <class Math, class Input, int kTileDepth>
struct GeneralGemm {
  static constexpr int kTileSize = 128;
  static void launch(const Job& job);
  static void preload();
};

template <class Input>
struct ColumnSums {
  static constexpr int kTileCols = 64;
  static void launch(const Job& job);
  static void preload();
};

void copy_strided(const gmm_strided_copy& copy, cudaStream_t stream);
void preload_copy();

struct Launcher {
  void (*launch)(const Job&);
  void (*preload)();
};

// One entry for each row of `kernels.def` and each architecture that it was built for.
struct KernelTable {
  std::vector<gmm_kernel> descriptors;
  std::vector<Launcher> launchers;
};

const KernelTable& kernel_table();

}  // namespace groupmm
