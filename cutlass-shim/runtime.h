// The CUDA runtime as the shim uses it: failures throw, and `entries.cuh` turns them into statuses.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include "failure.h"
#include "groupmm_shim.h"

// How shim-common names the runtime's calls, types and constants.
#define GPU(name) cuda##name

namespace groupmm {

using Stream = cudaStream_t;

void check(cudaError_t result, const char* doing);
void check(CUresult result, const char* doing);

// The driver calls that the runtime lacks. Nothing links libcuda, so they are looked up.
struct Driver {
  decltype(&cuGetErrorString) error_string;
  decltype(&cuCtxGetCurrent) current_context;
  decltype(&cuCtxGetDevice) current_device;
  decltype(&cuCtxGetId) context_id;
  decltype(&cuCtxPushCurrent) push_context;
  decltype(&cuCtxPopCurrent) pop_context;
  decltype(&cuDevicePrimaryCtxRetain) retain_primary_context;
  decltype(&cuStreamGetCtx) stream_context;
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map;
  int version;
};

const Driver& driver();

// Makes a queue's context current for a while: the stream's own, or for a default stream the
// caller's if that is on the right device, or else the device's primary context.
class QueueScope {
 public:
  explicit QueueScope(gmm_queue queue);
  ~QueueScope();
  QueueScope(const QueueScope&) = delete;
  QueueScope& operator=(const QueueScope&) = delete;

 private:
  bool pushed_ = false;
};

// No other context of this process has it, even once this one has been destroyed.
uint64_t current_context_id();

// In CTAs. A green context or a MIG slice may allow fewer than the whole GPU does.
unsigned largest_cluster_in_context();

int count_devices();
gmm_device describe_device(int device);

}  // namespace groupmm
