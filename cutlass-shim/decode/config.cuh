// What the decode kernels' configurations and descriptors have in common.
#pragma once

#include <algorithm>

#include "registry.cuh"
#include "warp.cuh"

namespace groupmm::decode {

// For `__launch_bounds__`. Only on Hopper is every configuration known to fit its share of the
// registers without a spill.
constexpr int min_ctas_per_sm(int ctas_per_sm) {
#if __CUDA_ARCH__ == 900
  return ctas_per_sm;
#else
  return std::min(ctas_per_sm, 3);
#endif
}

// Each of them takes plain ragged rows with a row-major A.
template <class Config>
Kernel describe(const std::string& method, unsigned macs_per_cycle) {
  using Input = typename Config::Input;
  const gmm_shape tile{Config::kBlockM, Config::kBlockN, Config::kBlockK};
  std::string name = (Config::kNeedsHopper ? "sm90_" : "sm80_") + name_of<Input>() + "_" + method +
                     "_" + name_of(tile);
  if (Config::kSplits > 1) name += "_split" + std::to_string(Config::kSplits);
  Kernel kernel = describe_gemm<Input>(name, tile, macs_per_cycle);
  kernel.outputs = kDtypeSet<Input>;
  kernel.features = GMM_TAKES_RAGGED_ROWS | GMM_TAKES_OPERAND_LISTS | GMM_TAKES_ALPHA;
  kernel.is_tuned = true;
  kernel.alignment_bytes = 16;
  kernel.a.layout = GMM_ROW_MAJOR;
  kernel.a.max_leading_dimension_bytes = kernel.b.max_leading_dimension_bytes = UINT32_MAX;
  kernel.sms_per_tile = Config::kSplits;
  kernel.schedule = GMM_CTA_PER_TILE;
  kernel.ctas_per_sm = Config::kCtasPerSm;
  return kernel;
}

// What an epilogue needs of D to store 16-byte vectors straight from registers.
constexpr gmm_operand_rule kVectorRows{
    .layout = GMM_ROW_MAJOR, .contiguous_multiple = 8, .max_leading_dimension_bytes = UINT32_MAX};

}  // namespace groupmm::decode
