#include "tile_scheduler.cuh"

#include <map>
#include <mutex>

namespace groupmm {
namespace {

// An XCD has 38 CUs on an MI300A, MI300X or MI325X, and 20 on an MI308X. An MI200's counts are
// multiples of neither.
constexpr unsigned xcds_of(unsigned cus) {
  for (const unsigned each : {38, 20}) {
    if (cus % each == 0) return cus / each;
  }
  return 1;
}
static_assert(xcds_of(304) == 8 && xcds_of(228) == 6 && xcds_of(38) == 1 && xcds_of(80) == 4);
static_assert(xcds_of(104) == 1 && xcds_of(110) == 1);

// Those of the partition that the device is. A wrong count would cost only speed.
unsigned count_xcds(int device) {
  constexpr auto kNumberOfXccs = hipDeviceAttribute_t(10018);
  int count = 0;
  if (hipDeviceGetAttribute(&count, kNumberOfXccs, device) == hipSuccess && count > 0) return count;
  // HIP 6 lacks that attribute.
  (void)hipGetLastError();
  return xcds_of(describe_device(device).sms);
}

constexpr bool places_each_tile_once(TileOrder order, unsigned tiles) {
  unsigned next = 0;
  for (unsigned xcd = 0; xcd < order.xcds; ++xcd) {
    for (unsigned cta = xcd; cta < tiles; cta += order.xcds) {
      if (order.place(cta, tiles) != next++) return false;
    }
  }
  return next == tiles;
}

// It also shows that an XCD's tiles are consecutive.
template <unsigned kXcds>
constexpr bool kPlacesEachTileOnce = kPlacesEachTileOnce<kXcds - 1> && [] {
  for (unsigned tiles = 0; tiles <= 3 * 304; tiles += tiles < 76 ? 1 : 19) {
    if (!places_each_tile_once({kXcds}, tiles)) return false;
  }
  return true;
}();
template <>
constexpr bool kPlacesEachTileOnce<0> = true;
static_assert(kPlacesEachTileOnce<8>);

}  // namespace

TileOrder TileOrder::of(const Job& job) {
  static std::mutex mutex;
  // Never destroyed: other threads may still launch while the process exits.
  static auto& known = *new std::map<int, unsigned>;
  const std::lock_guard lock(mutex);
  unsigned& xcds = known[job.queue.device];
  if (xcds == 0) xcds = count_xcds(job.queue.device);
  return {xcds};
}

}  // namespace groupmm
