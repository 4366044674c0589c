#include "tickets.cuh"

#include <atomic>
#include <random>

#include "launch.cuh"

namespace groupmm {
namespace {

__global__ void reset_counter_kernel(Tickets tickets) {
  admit_next_kernel();
  await_previous_kernel();
  *tickets.counter = {tickets.open_mark, 0};
}

}  // namespace

Tickets Tickets::open(const Job& job, void* scratch) {
  static std::atomic<uint64_t> marks = [] {
    std::random_device entropy;
    return std::uniform_int_distribution<uint64_t>{}(entropy);
  }();
  const Tickets tickets{static_cast<Counter*>(scratch), marks += 2 * kOpeningBit};
  if (is_capturing(job.stream())) enqueue(job, reset_counter_kernel, {1, 1}, tickets);
  return tickets;
}

void Tickets::preload() { groupmm::preload(reset_counter_kernel); }

}  // namespace groupmm
