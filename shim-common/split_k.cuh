// Ragged depth with too few tiles to fill the chip: each group is cut into pieces, which any
// product kernel takes for groups of their own. Their f32 results are then added in a fixed order.
#pragma once

#include "families.cuh"

namespace groupmm {

// For a launch with a `piece_depth`, whose kernel `product` launches.
size_t split_k_workspace_bytes(const gmm_launch& launch, const Launcher& product);
void launch_split_k(const Job& job, const Launcher& product);

void preload_split_k();

}  // namespace groupmm
