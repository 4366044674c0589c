// The tensor maps' workaround needs no driver, so no driver's version can turn it off.
#include "small_tensors.h"

#include <cassert>
#include <cstring>

// Whether bit 85 alone is cleared in a map that had every bit set.
static bool is_mended(uint64_t span_bytes) {
  CUtensorMap map, mended;
  std::memset(&map, 0xff, sizeof map);
  std::memset(&mended, 0xff, sizeof mended);
  reinterpret_cast<unsigned char*>(&mended)[85 / 8] ^= 1 << 85 % 8;
  groupmm::mend_small_tensor(map, span_bytes);
  return std::memcmp(&map, &mended, sizeof map) == 0;
}

int main() {
  assert(is_mended(0) && is_mended((128 << 10) - 1));
  assert(!is_mended(128 << 10));
}
