// An atomic tile counter in an uninitialised workspace, which no earlier launch can leave in a
// state that this one trusts.
//
// Each launch has a 64-bit tag of its own. The first CTA that does not find it there zeroes the
// counter and sets the tag, so an eager call needs no launch before the kernel. A workspace
// holds the tag by chance once in 2^63 calls. A CTA waits only for one that is already running.
//
// The replays of a graph all have the same tag, so a graph gets a small launch that does both.
#pragma once

#include <cuda/atomic>

#include "job.h"
#include "warp.cuh"

namespace groupmm {

struct TileCounter {
  struct Counter {
    uint64_t tag, count;
  };

  Counter* counter;
  uint64_t open_tag;

  // Under capture it queues that launch.
  static TileCounter open(const Job& job, void* workspace);
  static void preload();

  // One warp of a CTA calls this, and its first lane gets the counter's value before the increment.
  __device__ int64_t fetch_index_as_warp(bool& has_opened) const {
    // The warp spins as one. After a single lane's spin, ptxas would doubt that it has converged,
    // and use no uniform registers in the rest of the kernel.
    while (!__any_sync(kAllLanes, has_opened)) has_opened = lane() == 0 && try_to_open();
    // If all lanes had one address, ptxas would combine their atomics, and wait for the result
    // here.
    int64_t index = 0;
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; @p atom.global.add.u64 %0, [%1], 1; }"
                 : "+l"(index)
                 : "l"(&counter->count + lane()), "r"(lane())
                 : "memory");
    return index;
  }

 private:
  using Atomic = cuda::atomic_ref<uint64_t, cuda::thread_scope_device>;

  // It differs from the open tag while a CTA zeroes the counter.
  static constexpr uint64_t kOpeningBit = 1;

  __device__ bool try_to_open() const {
    const uint64_t opening_tag = open_tag ^ kOpeningBit;
    const Atomic tag(counter->tag);
    uint64_t seen = tag.load(cuda::memory_order_acquire);
    if (seen == open_tag) return true;
    if (seen == opening_tag ||
        !tag.compare_exchange_strong(seen, opening_tag, cuda::memory_order_relaxed)) {
      return false;
    }
    Atomic(counter->count).store(0, cuda::memory_order_relaxed);
    tag.store(open_tag, cuda::memory_order_release);
    return true;
  }
};

}  // namespace groupmm
