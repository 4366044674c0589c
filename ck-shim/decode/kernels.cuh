// The instances of the decode kernels, with one row for each. The MACs per cycle of a CU only rank
// them, and none is measured.
#pragma once

#include "ragged.cuh"
#include "slots.cuh"

namespace groupmm::decode {

// Without an activation or a gather, the small-M kernel serves short groups in 16 bits.
template <class Input>
std::vector<Kernel> plain_kernels(unsigned architecture) {
  return {
      // Input, and whether B is quantised.
      slots::instance<Input, false>(architecture, 1000),
      // Input, whether B is quantised, tile M and stages.
      ragged::instance<Config<Input, false, 32, 2>>(architecture, GMM_ACTIVATED_GEMM, 1100),
  };
}

template <class Input>
std::vector<Kernel> quantized_kernels(unsigned architecture) {
  std::vector all{slots::instance<Input, true>(architecture, 400)};
  // With these, groups of up to about 1,000 rows keep their weights packed, as they do on an H100.
  const unsigned low = architecture == 0x950 ? 3000 : 2600,
                 tall = architecture == 0x950 ? 2300 : 2000;
  // The same code serves with an activation and without.
  for (const gmm_operation operation : {GMM_GEMM, GMM_ACTIVATED_GEMM}) {
    all.push_back(ragged::instance<Config<Input, true, 32, 2>>(architecture, operation, low));
    all.push_back(ragged::instance<Config<Input, true, 96, 1>>(architecture, operation, tall));
  }
  return all;
}

// The launch that quantises the activations of sorted rows computes them too.
template <class Input>
std::vector<Kernel> fp8_kernels(unsigned architecture) {
  return {slots::instance<Input, false>(architecture, 2000),
          ragged::instance<Config<Input, false, 32, 2>>(architecture, GMM_GEMM, 2200)};
}

}  // namespace groupmm::decode
