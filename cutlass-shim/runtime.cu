#include "runtime.h"

#include <cstdio>
#include <map>
#include <mutex>
#include <string>

namespace groupmm {
namespace {

// Asking for CUDA 12.0's symbols pins their signatures, whatever the driver's age.
constexpr unsigned kDriverApiVersion = 12000;

template <class Function>
void look_up(Function& function, const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kDriverApiVersion, cudaEnableDefault),
        "loading the CUDA driver");
  if (!address) {
    throw std::runtime_error(std::string("the CUDA driver lacks ") + name + "; update the driver");
  }
  function = reinterpret_cast<Function>(address);
}

// Retained once and never released: the kernels and the flag for bad adapters live in it.
CUcontext primary_context(int device) {
  static std::mutex mutex;
  static std::map<int, CUcontext> contexts;
  const std::lock_guard lock(mutex);
  CUcontext& context = contexts[device];
  if (!context) check(driver().retain_primary_context(&context, device), "creating a context");
  return context;
}

bool is_default_stream(CUstream stream) {
  return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

// It never runs. The runtime answers questions about clusters only for some kernel.
__global__ void empty_kernel() {}

}  // namespace

void check(cudaError_t result, const char* doing) {
  if (result == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  const std::string message = std::string(doing) + ": " + cudaGetErrorString(result);
  if (result == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw std::runtime_error(message);
}

void check(CUresult result, const char* doing) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().error_string(result, &text);
  const std::string message = std::string(doing) + ": " + (text ? text : "unknown driver error");
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory(message);
  throw std::runtime_error(message);
}

const Driver& driver() {
  static const Driver loaded = [] {
    Driver calls{};
    look_up(calls.error_string, "cuGetErrorString");
    look_up(calls.current_context, "cuCtxGetCurrent");
    look_up(calls.current_device, "cuCtxGetDevice");
    look_up(calls.context_id, "cuCtxGetId");
    look_up(calls.push_context, "cuCtxPushCurrent");
    look_up(calls.pop_context, "cuCtxPopCurrent");
    look_up(calls.retain_primary_context, "cuDevicePrimaryCtxRetain");
    look_up(calls.stream_context, "cuStreamGetCtx");
    look_up(calls.encode_tensor_map, "cuTensorMapEncodeTiled");
    check(cudaDriverGetVersion(&calls.version), "reading the driver's version");
    return calls;
  }();
  return loaded;
}

QueueScope::QueueScope(gmm_queue queue) {
  const Driver& calls = driver();
  const auto stream = static_cast<CUstream>(queue.stream);
  CUcontext current = nullptr, wanted = nullptr;
  check(calls.current_context(&current), "reading the current context");
  if (!is_default_stream(stream)) {
    // Before CUDA 13, a green context's stream does not say. It takes work from the primary
    // context.
    const CUresult result = calls.stream_context(stream, &wanted);
    if (result != CUDA_ERROR_NOT_SUPPORTED) check(result, "reading the stream's context");
  }
  if (!wanted) {
    CUdevice device = -1;
    if (current) check(calls.current_device(&device), "reading the current device");
    wanted = device == queue.device ? current : primary_context(queue.device);
  }
  if (wanted == current) return;
  check(calls.push_context(wanted), "switching context");
  pushed_ = true;
}

QueueScope::~QueueScope() {
  CUcontext popped;
  if (pushed_) driver().pop_context(&popped);
}

uint64_t current_context_id() {
  unsigned long long id;
  check(driver().context_id(nullptr, &id), "identifying the current context");
  return id;
}

unsigned largest_cluster_in_context() {
  // A thread seldom changes its context, so it remembers only the last.
  thread_local struct {
    uint64_t context;
    int ctas;
  } known{};
  const uint64_t context = current_context_id();
  if (known.ctas == 0 || known.context != context) {
    const cudaLaunchConfig_t config{/*gridDim=*/1024, /*blockDim=*/32};
    int ctas;
    check(cudaOccupancyMaxPotentialClusterSize(&ctas, empty_kernel, &config),
          "asking how large a cluster may be");
    known = {context, ctas};
  }
  return known.ctas;
}

int count_devices() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaErrorNoDevice) return 0;
  check(result, "starting CUDA");
  driver();
  return count;
}

gmm_device describe_device(int device) {
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, device), "querying a device");
  gmm_device info{};
  info.architecture_id = 10 * properties.major + properties.minor;
  std::snprintf(info.name, sizeof info.name, "%s", properties.name);
  std::snprintf(info.architecture, sizeof info.architecture, "sm%u", info.architecture_id);
  info.sms = properties.multiProcessorCount;
  info.shared_bytes = properties.sharedMemPerBlockOptin;
  info.memory_bytes = properties.totalGlobalMem;
  return info;
}

}  // namespace groupmm
