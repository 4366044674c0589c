// The decode kernels whose weights have the type of their rows.
#include "kernels.cuh"

namespace groupmm::decode {
namespace {

std::vector<Kernel> kernels(unsigned architecture) {
  std::vector<Kernel> all = plain_kernels<bf16>(architecture);
  const auto add = [&](const auto& more) { all.insert(all.end(), more.begin(), more.end()); };
  add(plain_kernels<f16>(architecture));
  // It agrees with `kIsListed`.
  if (architecture != 0x90a) add(fp8_kernels<e4m3>(architecture));
  if (architecture == 0x942) add(fp8_kernels<e4m3_fnuz>(architecture));
  return all;
}

const Registration registration({.order = 80,
                                 .interpreted = {0x90a, 0x942, 0x950},
                                 .kernels = kernels});

}  // namespace
}  // namespace groupmm::decode
