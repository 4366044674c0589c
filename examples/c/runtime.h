// The program's own memory and stream: CUDA's with USE_CUDA, HIP's with USE_HIP, or the host's.
#pragma once

#include <groupmm.h>

#include <cstdlib>
#include <cstring>
#include <stdexcept>

#if defined(USE_CUDA)
#include <cuda_runtime_api.h>
#define GPU(name) cuda##name
constexpr groupmm_device kDevice{GROUPMM_CUDA, 0};
#elif defined(USE_HIP)
#include <hip/hip_runtime_api.h>
#define GPU(name) hip##name
constexpr groupmm_device kDevice{GROUPMM_HIP, 0};
#else
constexpr groupmm_device kDevice{GROUPMM_CPU, 0};
#endif

#ifdef GPU
inline void check(GPU(Error_t) error) {
  if (error != GPU(Success)) throw std::runtime_error(GPU(GetErrorString)(error));
}

inline GPU(Stream_t) stream() {
  static GPU(Stream_t) created = nullptr;
  if (!created) check(GPU(StreamCreateWithFlags)(&created, GPU(StreamNonBlocking)));
  return created;
}

inline void* allocate(size_t bytes) {
  void* memory = nullptr;
  check(GPU(Malloc)(&memory, bytes));
  return memory;
}

inline void release(void* memory) { (void)GPU(Free)(memory); }

inline void copy(void* to, const void* from, size_t bytes, bool to_device) {
  const auto kind = to_device ? GPU(MemcpyHostToDevice) : GPU(MemcpyDeviceToHost);
  check(GPU(MemcpyAsync)(to, from, bytes, kind, stream()));
  check(GPU(StreamSynchronize)(stream()));
}
#else
inline void* stream() { return nullptr; }
inline void* allocate(size_t bytes) { return std::malloc(bytes); }
inline void release(void* memory) { std::free(memory); }
inline void copy(void* to, const void* from, size_t bytes, bool) { std::memcpy(to, from, bytes); }
#endif
