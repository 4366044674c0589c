// Split-K, for ragged K with too few tiles to fill the chip. Each group's K is divided into splits,
// which a GEMM kernel takes for groups of their own. Their f32 results, the partials, are then
// added in a fixed order.
//
// Where the tiles are enough but one group may hold most of K, only such hot groups are split. The
// kernel then runs twice: on the other groups as they are, and on the splits.
#pragma once

#include "registry.cuh"

namespace groupmm {

inline bool splits_k(const gmm_launch& launch) {
  return launch.kind == GMM_LAUNCH_GEMM &&
         (launch.work.gemm.split_k || launch.work.gemm.hot_splits);
}

// For such a launch, whose splits `kernel` multiplies.
size_t split_k_workspace_bytes(const gmm_launch& launch, const Kernel& kernel);
void launch_split_k(const Job& job, const Kernel& kernel);

void preload_split_k();

}  // namespace groupmm
