// The HIP runtime as the shim uses it: failures throw, and `entries.cuh` turns them into statuses.
#pragma once

#include <string>

#include "failure.h"
#include "groupmm_shim.h"
#include "imports.h"

// How shim-common names the runtime's calls, types and constants.
#define GPU(name) hip##name

namespace groupmm {

using Stream = hipStream_t;

void check(hipError_t result, const char* doing);

// Makes a queue's device current until the end of the scope.
class QueueScope {
 public:
  explicit QueueScope(gmm_queue queue);
  ~QueueScope();
  QueueScope(const QueueScope&) = delete;
  QueueScope& operator=(const QueueScope&) = delete;

 private:
  int previous_, wanted_;
};

// HIP has one context for each device.
uint64_t current_context_id();

int count_devices();
gmm_device describe_device(int device);

// Such as "gfx942" for 0x942.
std::string architecture_name(unsigned id);

}  // namespace groupmm
