#include "tile_counter.cuh"

#include <atomic>
#include <random>

#include "launch.cuh"

namespace groupmm {
namespace {

__global__ void reset_counter_kernel(TileCounter tile_counter) {
  pdl_launch_dependents();
  pdl_wait();
  *tile_counter.counter = {tile_counter.open_tag, 0};
}

}  // namespace

TileCounter TileCounter::open(const Job& job, void* workspace) {
  static std::atomic<uint64_t> tags = [] {
    std::random_device entropy;
    return std::uniform_int_distribution<uint64_t>{}(entropy);
  }();
  const TileCounter tile_counter{static_cast<Counter*>(workspace), tags += 2 * kOpeningBit};
  if (job.is_capturing()) enqueue(job, reset_counter_kernel, {1, 1}, tile_counter);
  return tile_counter;
}

void TileCounter::preload() { groupmm::preload(reset_counter_kernel); }

}  // namespace groupmm
