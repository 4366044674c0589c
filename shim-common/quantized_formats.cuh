// The formats of a kernel that dequantises its weights as it reads them.
#pragma once

#include "registry.cuh"

namespace groupmm {

// The K of the blocks of scales that it lists, but for NVFP4's, which have half of that.
constexpr int kListedBlockK = 32;

// For `Kernel::inputs`. Beside the 4-bit formats, it has those of FP8 weights with these elements.
template <class Input>
std::vector<gmm_format_pair> quantized_formats(std::initializer_list<gmm_dtype> fp8_elements) {
  std::vector<gmm_format_pair> pairs;
  const auto add = [&](gmm_dtype element, gmm_dtype scale, uint32_t block_k) -> gmm_format& {
    return pairs
        .emplace_back(gmm_format_pair{{kDtypeOf<Input>}, {element, true, scale, block_k, 1}})
        .b;
  };
  add(GMM_E2M1, GMM_E8M0, kListedBlockK);
  add(GMM_E2M1, GMM_E4M3, kListedBlockK / 2).has_global_scales = true;
  for (const gmm_dtype scale : {GMM_BF16, GMM_F16, GMM_F32}) {
    add(GMM_U4, scale, kListedBlockK);
    add(GMM_U4, scale, kListedBlockK).has_zero_points = true;
  }
  for (const gmm_dtype element : fp8_elements) {
    for (const gmm_dtype scale : {GMM_F32, GMM_BF16, GMM_F16, GMM_E8M0}) {
      add(element, scale, kListedBlockK);
    }
  }
  return pairs;
}

}  // namespace groupmm
