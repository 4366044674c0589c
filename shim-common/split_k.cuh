// Split-K, for ragged K with too few tiles to fill the chip. Each group's K is divided into splits,
// which a GEMM kernel takes for groups of their own. Their f32 results, the partials, are then
// added in a fixed order.
#pragma once

#include "registry.cuh"

namespace groupmm {

// For a GEMM with a `split_k`, whose splits `kernel` multiplies.
size_t split_k_workspace_bytes(const gmm_launch& launch, const Kernel& kernel);
void launch_split_k(const Job& job, const Kernel& kernel);

void preload_split_k();

}  // namespace groupmm
