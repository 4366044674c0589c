// A fault of some drivers, which every kernel that has tensor maps must avoid.
#pragma once

#include <cstdint>

#include "runtime.h"

namespace groupmm {

// Drivers up to 13.1 set a bit for tensors under 128 KiB that can make the copy engine read past
// them. Releases of CUTLASS after the pinned one clear it in the same way.
inline void mend_small_tensor(CUtensorMap& map, uint64_t span_bytes) {
  if (driver().version <= 13010 && span_bytes < (128 << 10)) {
    reinterpret_cast<uint64_t*>(&map)[1] &= ~(uint64_t(1) << 21);
  }
}

}  // namespace groupmm
