// The CUDA runtime as the shim uses it: failures throw, and `api.cu` turns them into statuses.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <stdexcept>

#include "groupmm_shim.h"

namespace groupmm {

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void check(cudaError_t result, const char* doing);
void check(CUresult result, const char* doing);

// The driver calls that the runtime lacks. Nothing links libcuda, so they are looked up.
struct Driver {
  decltype(&cuGetErrorString) error_string;
  decltype(&cuCtxGetCurrent) current_context;
  decltype(&cuCtxGetDevice) current_device;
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
class ContextScope {
 public:
  explicit ContextScope(gmm_queue queue);
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  bool pushed_ = false;
};

gmm_device describe_device(int device);

}  // namespace groupmm
