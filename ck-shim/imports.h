// The calls that the shim makes into libamdhip64, which it does not link. So one shim serves HIP 6
// and 7, uses the very library that the core chose, and lists its kernels where there is none.
#pragma once

#include <hip/hip_runtime.h>

#include <cstddef>

namespace groupmm {

// `hipDeviceProp_tR0600`, the form of HIP 6 and 7, which older headers lack.
struct DeviceProperties {
  char name[256];
  char identifiers[32];
  size_t totalGlobalMem, sharedMemPerBlock;
  char limits[84];
  int multiProcessorCount;
  char features[768];
  char gcnArchName[256];
  char rest[56];
};

#if HIP_VERSION_MAJOR >= 6
#define GROUPMM_SAME_PLACE(field) \
  static_assert(offsetof(DeviceProperties, field) == offsetof(hipDeviceProp_tR0600, field));
GROUPMM_SAME_PLACE(totalGlobalMem)
GROUPMM_SAME_PLACE(sharedMemPerBlock)
GROUPMM_SAME_PLACE(multiProcessorCount)
GROUPMM_SAME_PLACE(gcnArchName)
static_assert(sizeof(DeviceProperties) == sizeof(hipDeviceProp_tR0600));
#endif

// Each returns a `hipError_t`.
#define GROUPMM_IMPORTS(X)                                                                  \
  X(hipDeviceSynchronize)                                                                   \
  X(hipDeviceGetAttribute, int*, hipDeviceAttribute_t, int)                                 \
  X(hipEventCreate, hipEvent_t*)                                                            \
  X(hipEventDestroy, hipEvent_t)                                                            \
  X(hipEventElapsedTime, float*, hipEvent_t, hipEvent_t)                                    \
  X(hipEventRecord, hipEvent_t, hipStream_t)                                                \
  X(hipEventSynchronize, hipEvent_t)                                                        \
  X(hipFree, void*)                                                                         \
  X(hipGetDevice, int*)                                                                     \
  X(hipGetDeviceCount, int*)                                                                \
  X(hipGetLastError)                                                                        \
  X(hipGraphDestroy, hipGraph_t)                                                            \
  X(hipGraphExecDestroy, hipGraphExec_t)                                                    \
  X(hipGraphInstantiateWithFlags, hipGraphExec_t*, hipGraph_t, unsigned long long)          \
  X(hipGraphLaunch, hipGraphExec_t, hipStream_t)                                            \
  X(hipHostGetDevicePointer, void**, void*, unsigned)                                       \
  X(hipHostRegister, void*, size_t, unsigned)                                               \
  X(hipMalloc, void**, size_t)                                                              \
  X(hipMemGetInfo, size_t*, size_t*)                                                        \
  X(hipMemcpyAsync, void*, const void*, size_t, hipMemcpyKind, hipStream_t)                 \
  X(hipMemsetAsync, void*, int, size_t, hipStream_t)                                        \
  X(hipModuleGetFunction, hipFunction_t*, hipModule_t, const char*)                         \
  X(hipModuleGetGlobal, hipDeviceptr_t*, size_t*, hipModule_t, const char*)                 \
  X(hipModuleLaunchKernel, hipFunction_t, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, unsigned, hipStream_t, void**, void**)                                        \
  X(hipModuleLoadData, hipModule_t*, const void*)                                           \
  X(hipSetDevice, int)                                                                      \
  X(hipStreamBeginCapture, hipStream_t, hipStreamCaptureMode)                               \
  X(hipStreamCreateWithFlags, hipStream_t*, unsigned)                                       \
  X(hipStreamDestroy, hipStream_t)                                                          \
  X(hipStreamEndCapture, hipStream_t, hipGraph_t*)                                          \
  X(hipStreamIsCapturing, hipStream_t, hipStreamCaptureStatus*)                             \
  X(hipStreamSynchronize, hipStream_t)                                                      \
  X(hipThreadExchangeStreamCaptureMode, hipStreamCaptureMode*)

// In this namespace they hide the header's functions, whose signatures they must have.
#define GROUPMM_DECLARE(name, ...)        \
  inline hipError_t (*name)(__VA_ARGS__); \
  static_assert(sizeof(static_cast<decltype(name)>(::name)));
GROUPMM_IMPORTS(GROUPMM_DECLARE)

inline const char* (*hipGetErrorString)(hipError_t);
inline hipError_t (*hipGetDevicePropertiesR0600)(DeviceProperties*, int);

// Looks all of them up in a library that `dlopen` gave.
void attach_runtime(void* library);

}  // namespace groupmm
