// The tile scheduler of the persistent kernels. Tiles go to CTAs in rounds, by a static order, so
// no CTA ever waits for another. Each wave reads the offsets itself.
#pragma once

#include "groups.cuh"
#include "job.h"
#include "mfma.cuh"

namespace groupmm {

// Each XCD has an L2 of its own, and the hardware deals CTAs to the XCDs in turn. So in each round,
// the CTAs of one XCD get consecutive tiles, which share operands.
struct TileOrder {
  unsigned xcds;

  static TileOrder of(const Job& job);

  // Which of a round's `tiles` a CTA gets, if its number is below that.
  __host__ __device__ constexpr unsigned place(unsigned cta, unsigned tiles) const {
    const unsigned xcd = cta % xcds, longer = tiles % xcds;
    return xcd * (tiles / xcds) + (xcd < longer ? xcd : longer) + cta / xcds;
  }

  // Calls `work` with this CTA's tile numbers, which grow. A short last round also has all XCDs.
  template <class Work>
  __device__ __forceinline__ void for_each(int64_t tiles, Work work) const {
    struct {
      int64_t first, tiles;
      unsigned cta, ctas;
      TileOrder order;
    } loop{0, tiles, blockIdx.x, gridDim.x, *this};
    while (uniform(int(loop.first + loop.cta < loop.tiles))) {
      const unsigned in_round = clamp(loop.tiles - loop.first, 0, loop.ctas);
      const int64_t number = loop.first + loop.order.place(loop.cta, in_round);
      loop.first += loop.ctas;
      // Scalar registers are the scarcer kind, and the divisions must not be hoisted into more.
      asm volatile(""
                   : "+v"(loop.first), "+v"(loop.tiles), "+v"(loop.cta), "+v"(loop.ctas),
                     "+v"(loop.order.xcds));
      work(uniform(number));
    }
  }
};

struct TileScheduler {
  GroupSource groups;
  Tiling tiling;
  TileOrder order;

  static size_t workspace_bytes(const gmm_gemm&) { return 0; }

  static TileScheduler open(const Job& job, const GroupSource& groups, Tiling tiling, void*) {
    return {groups, tiling, TileOrder::of(job)};
  }

  static void preload() {}
};

// All threads of the CTA call `work` for each of its tiles. `scheduler` is called for each use, so
// that registers need not hold its fields meanwhile.
//
// If the caller changes the offsets during the launch, waves may disagree on their tiles. Each of
// those is still valid, and a barrier does not wait for a wave that has ended.
template <class Scheduler, class Work>
__device__ __forceinline__ void for_each_tile(Scheduler scheduler, Work work) {
  GroupChunk chunk{}, last{};
  last.open(scheduler().groups);
#pragma nounroll
  for (int pass = 0; pass < 2; ++pass) {
    const TileScheduler& given = scheduler();
    last.seek(given.groups, given.tiling, pass == 0 ? 0 : INT64_MAX);
    if (pass == 0) chunk = last;
  }
  scheduler().order.for_each(of_last_lane(last.tiles_end), [&](int64_t number) {
    const TileScheduler& given = scheduler();
    const TileCoord place = uniform(chunk.seek(given.groups, given.tiling, number));
    if (place.index < 0) return;
    work(uniform(given.tiling.tile_at(place.index, place.group, place.tile)));
    // The next tile's first writes to LDS must not overtake this one's last reads.
    __syncthreads();
  });
}

template <class Work>
__device__ __forceinline__ void for_each_tile(const TileScheduler& scheduler, Work work) {
  for_each_tile([&]() -> const TileScheduler& { return scheduler; }, work);
}

}  // namespace groupmm
