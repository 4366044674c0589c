// A fault of some drivers, which every kernel that has tensor maps must avoid.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace groupmm {

// A driver may set a bit for tensors under 128 KiB that makes TMA read past them. The version that
// it reports does not say whether it does, so the bit is always cleared. `span_bytes` reaches from
// the tensor's first element to its last, and must not be overstated.
inline void patch_small_tensor(CUtensorMap& map, uint64_t span_bytes) {
  if (span_bytes < (128 << 10)) reinterpret_cast<uint64_t*>(&map)[1] &= ~(uint64_t(1) << 21);
}

}  // namespace groupmm
