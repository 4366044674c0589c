#include "flags.cuh"

#include <sys/mman.h>

#include <atomic>
#include <map>
#include <mutex>

#include "capture.h"
#include "launch.cuh"

namespace groupmm {
namespace {

// Part of the module, so that it needs no allocation.
__device__ unsigned saw_bad_adapters;

enum : unsigned { kClear, kSet, kPolled };

struct MappedFlag {
  int device;
  std::atomic<unsigned>* on_host;
  unsigned* on_device;
};

// One for each context. Never destroyed: other threads may still launch while the process exits.
struct MappedFlags {
  std::mutex mutex;
  std::map<uint64_t, MappedFlag> by_context;
};

MappedFlags& mapped_flags() {
  static auto& flags = *new MappedFlags;
  return flags;
}

// The page is our own, since the runtime's would go when the caller destroys its context.
MappedFlag map_flag(int device) {
  constexpr size_t kBytes = sizeof(unsigned);
  const RelaxedCapture relaxed;
  void* page = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (page == MAP_FAILED) throw OutOfMemory("the host has no memory for the flag for bad offsets");
  const auto on_host = new (page) std::atomic<unsigned>(kClear);
  const auto registered = GPU(HostRegister)(page, kBytes, GPU(HostRegisterMapped));
  if (registered != GPU(Success)) munmap(page, kBytes);
  check(registered, "mapping the flag for bad offsets");
  void* on_device;
  check(GPU(HostGetDevicePointer)(&on_device, page, 0), "finding the flag for bad offsets");
  return {device, on_host, static_cast<unsigned*>(on_device)};
}

// Calls `test` with each flag of the device, and says whether it held for any.
template <class Test>
bool test_each(int device, Test test) {
  MappedFlags& flags = mapped_flags();
  const std::lock_guard lock(flags.mutex);
  bool any = false;
  for (const auto& [context, flag] : flags.by_context) {
    any |= flag.device == device && test(*flag.on_host);
  }
  return any;
}

}  // namespace

unsigned* bad_offsets_flag(int device) {
  MappedFlags& flags = mapped_flags();
  const uint64_t context = current_context_id();
  const std::lock_guard lock(flags.mutex);
  auto found = flags.by_context.find(context);
  if (found == flags.by_context.end()) {
    found = flags.by_context.emplace(context, map_flag(device)).first;
  }
  return found->second.on_device;
}

unsigned* bad_adapters_flag() { return static_cast<unsigned*>(find_variable(&saw_bad_adapters)); }

bool poll_bad_offsets(gmm_queue queue) {
  if (!test_each(queue.device, [](const auto& flag) { return flag == kSet; })) return false;
  const QueueScope scope(queue);
  if (is_capturing(static_cast<Stream>(queue.stream))) return false;
  return test_each(queue.device, [](auto& flag) {
    unsigned expected = kSet;
    return flag.compare_exchange_strong(expected, kPolled);
  });
}

bool take_flags(int device) {
  const auto wait = [] { check(GPU(DeviceSynchronize)(), "waiting for the device"); };
  unsigned of_adapters = 0;
  wait();
  check(GPU(MemcpyAsync)(&of_adapters, bad_adapters_flag(), sizeof of_adapters,
                         GPU(MemcpyDeviceToHost), nullptr),
        "reading the flag");
  wait();
  if (of_adapters) {
    check(GPU(MemsetAsync)(bad_adapters_flag(), 0, sizeof of_adapters, nullptr),
          "clearing the flag");
    wait();
  }
  return test_each(device, [](auto& flag) { return flag.exchange(kClear) != kClear; }) ||
         of_adapters;
}

}  // namespace groupmm
