// An atomic tile counter in dirty scratch memory, which no earlier launch can leave in a state that
// this one trusts.
//
// Each launch has a 64-bit mark of its own. The first worker that does not find it there zeroes the
// counter and sets the mark, so an eager call needs no launch before the kernel. Scratch memory
// holds the mark by chance once in 2^63 calls. A worker waits only for one that is already running.
//
// The replays of a graph all have the same mark, so a graph gets a small launch that does both.
#pragma once

#include <cuda/atomic>

#include "job.h"
#include "warp.cuh"

namespace groupmm {

struct TileCounter {
  struct Counter {
    uint64_t mark, drawn;
  };

  Counter* counter;
  uint64_t open_mark;

  // Under capture it queues that launch.
  static TileCounter open(const Job& job, void* scratch);
  static void preload();

  // A worker's warp calls this, and its first lane gets the ticket.
  __device__ int64_t fetch_index_as_warp(bool& has_opened) const {
    // The warp spins as one. After a single lane's spin, ptxas would doubt that it has converged,
    // and use no uniform registers in the rest of the kernel.
    while (!__any_sync(kAllLanes, has_opened)) has_opened = lane() == 0 && try_to_open();
    return lane() == 0 ? Atomic(counter->drawn).fetch_add(1, cuda::memory_order_relaxed) : 0;
  }

 private:
  using Atomic = cuda::atomic_ref<uint64_t, cuda::thread_scope_device>;

  // It differs from the open mark while a worker zeroes the counter.
  static constexpr uint64_t kOpeningBit = 1;

  __device__ bool try_to_open() const {
    const uint64_t opening_mark = open_mark ^ kOpeningBit;
    const Atomic mark(counter->mark);
    uint64_t seen = mark.load(cuda::memory_order_acquire);
    if (seen == open_mark) return true;
    if (seen == opening_mark ||
        !mark.compare_exchange_strong(seen, opening_mark, cuda::memory_order_relaxed)) {
      return false;
    }
    Atomic(counter->drawn).store(0, cuda::memory_order_relaxed);
    mark.store(open_mark, cuda::memory_order_release);
    return true;
  }
};

}  // namespace groupmm
