// The tensor maps' workaround needs no driver, so no driver's version can turn it off.
#include "small_tensors.h"

#include <cassert>
#include <cstring>

// Whether bit 85 alone is cleared in a map that had every bit set.
static bool is_patched(uint64_t span_bytes) {
  CUtensorMap map, patched;
  std::memset(&map, 0xff, sizeof map);
  std::memset(&patched, 0xff, sizeof patched);
  reinterpret_cast<unsigned char*>(&patched)[85 / 8] ^= 1 << 85 % 8;
  groupmm::patch_small_tensor(map, span_bytes);
  return std::memcmp(&map, &patched, sizeof map) == 0;
}

int main() {
  assert(is_patched(0) && is_patched((128 << 10) - 1));
  assert(!is_patched(128 << 10));
}
