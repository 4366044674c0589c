// The families of kernels for serving, which `serving/kernels.def` names.
#pragma once

#include <algorithm>

#include "families.cuh"
#include "warp.cuh"

namespace groupmm {

// For `__launch_bounds__`. Only on Hopper are the rows known to fit their share of the registers
// without a spill.
constexpr int blocks_with_registers(int blocks_per_sm) {
#if __CUDA_ARCH__ == 900
  return blocks_per_sm;
#else
  return std::min(blocks_per_sm, 3);
#endif
}

// A deep kernel's warps, and on Hopper a cluster's blocks, share the depth of one tile. A wide
// kernel's block sweeps through neighbouring tiles, and never drains its pipeline between them.
enum class Reach { deep, wide };

// `kSizes` are in the order of a row.
template <class Input_, Reach kReach, int... kSizes>
struct ServingGemm {
  using Input = Input_;
  static constexpr int kRow[] = {kSizes...};
  static constexpr int kBlockM = kRow[0], kBlockN = kRow[1], kBlockK = kRow[2], kStages = kRow[3];
  static constexpr int kWarpsDown = kRow[4], kWarpsAcross = kRow[5], kWarpsDeep = kRow[6];
  static constexpr int kCtasPerSm = kRow[7], kSplits = kRow[8];
  static constexpr bool kIsWide = kReach == Reach::wide, kUsesWarpgroups = kWarpsDown % 4 == 0;
  static constexpr bool kNeedsHopper = kUsesWarpgroups || kSplits > 1;
  static constexpr int kThreads = kWarpSize * kWarpsDown * kWarpsAcross * kWarpsDeep;
  static constexpr int kStagesBytes = kStages * (kBlockM + kBlockN) * kBlockK * sizeof(Input);
  // With what the search for strips keeps.
  static constexpr int kSharedBytes = kStagesBytes + 2048;
  static_assert(!kIsWide || kSplits == 1);

  static void launch(const Job& job);
  static void preload();
};

// For plain ragged rows. It has no stages, and its warps lie across a wide tile or share a deep
// one.
template <class Input_, Reach kReach, int... kSizes>
struct DirectGemm {
  using Input = Input_;
  static constexpr int kRow[] = {kSizes...};
  static constexpr int kBlockM = 16, kBlockN = kRow[0], kBlockK = kRow[1], kWarps = kRow[2];
  static constexpr int kCtasPerSm = kRow[3], kSplits = kRow[4];
  static constexpr bool kIsWide = kReach == Reach::wide, kNeedsHopper = kSplits > 1;
  static constexpr int kThreads = kWarps * kWarpSize, kStagesBytes = 0;

  static void launch(const Job& job);
  static void preload();
};

}  // namespace groupmm
