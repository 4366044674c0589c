#include "runtime.h"

#include <cstdio>

namespace groupmm {

void check(hipError_t result, const char* doing) {
  if (result == hipSuccess) return;
  const std::string message = std::string(doing) + ": " + hipGetErrorString(result);
  (void)hipGetLastError();  // or the caller's next check would report it again
  if (result == hipErrorOutOfMemory) throw OutOfMemory(message);
  throw std::runtime_error(message);
}

QueueScope::QueueScope(gmm_queue queue) : wanted_(queue.device) {
  check(hipGetDevice(&previous_), "reading the current device");
  if (wanted_ != previous_) check(hipSetDevice(wanted_), "switching device");
}

QueueScope::~QueueScope() {
  if (wanted_ != previous_) (void)hipSetDevice(previous_);
}

uint64_t current_context_id() {
  int device;
  check(hipGetDevice(&device), "reading the current device");
  return device;
}

int count_devices() {
  int count = 0;
  const hipError_t result = hipGetDeviceCount(&count);
  if (result == hipErrorNoDevice) return 0;
  check(result, "starting HIP");
  return count;
}

gmm_device describe_device(int device) {
  DeviceProperties properties{};
  check(hipGetDevicePropertiesR0600(&properties, device), "querying a device");
  gmm_device info{};
  std::snprintf(info.name, sizeof info.name, "%s", properties.name);
  // Such as `gfx942:sramecc+:xnack-`. The kernels are built for either setting of each feature.
  std::sscanf(properties.gcnArchName, "%31[^:]", info.architecture);
  std::sscanf(info.architecture, "gfx%x", &info.architecture_id);
  info.sms = properties.multiProcessorCount;
  info.shared_bytes = properties.sharedMemPerBlock;
  info.memory_bytes = properties.totalGlobalMem;
  return info;
}

std::string architecture_name(unsigned id) {
  char name[16];
  std::snprintf(name, sizeof name, "gfx%x", id);
  return name;
}

}  // namespace groupmm
