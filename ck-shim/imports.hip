#include "imports.h"

#include <dlfcn.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

namespace groupmm {
namespace {

void** (*register_code)(const void* bundle);
void (*register_kernel)(void** code, const void* handle, char* function, const char* name,
                        unsigned thread_limit, void* thread, void* block, void* block_size,
                        void* grid_size, int* wave_size);
void (*register_variable)(void** code, void* shadow, char* host_name, char* name, int is_extern,
                          size_t bytes, int is_constant, int is_global);

// What the compiler's initialisers registered while the shim loaded, before it had a runtime.
std::vector<std::function<void()>>& registrations() {
  static std::vector<std::function<void()>> waiting;
  return waiting;
}

template <class Function>
void look_up(void* library, Function& function, const char* name) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (!function)
    throw std::runtime_error(std::string("libamdhip64 lacks ") + name + "; update ROCm");
}

}  // namespace

void attach_runtime(void* library) {
#define GROUPMM_LOOK_UP(name, ...) look_up(library, name, #name);
  GROUPMM_IMPORTS(GROUPMM_LOOK_UP)
  GROUPMM_LOOK_UP(hipGetErrorString)
  GROUPMM_LOOK_UP(hipGetDevicePropertiesR0600)
  look_up(library, register_code, "__hipRegisterFatBinary");
  look_up(library, register_kernel, "__hipRegisterFunction");
  look_up(library, register_variable, "__hipRegisterVar");
  for (const auto& registration : registrations()) registration();
  registrations().clear();
}

}  // namespace groupmm

// The compiler calls these. The handle that it gets holds the runtime's own, once there is one.
extern "C" {

void*** __hipRegisterFatBinary(const void* bundle) {
  void*** const code = new void**;
  groupmm::registrations().push_back([=] { *code = groupmm::register_code(bundle); });
  return code;
}

void __hipRegisterFunction(void*** code, const void* handle, char* function, const char* name,
                           unsigned thread_limit, void* thread, void* block, void* block_size,
                           void* grid_size, int* wave_size) {
  groupmm::registrations().push_back([=] {
    groupmm::register_kernel(*code, handle, function, name, thread_limit, thread, block, block_size,
                             grid_size, wave_size);
  });
}

void __hipRegisterVar(void*** code, void* shadow, char* host_name, char* name, int is_extern,
                      size_t bytes, int is_constant, int is_global) {
  groupmm::registrations().push_back([=] {
    groupmm::register_variable(*code, shadow, host_name, name, is_extern, bytes, is_constant,
                               is_global);
  });
}

// The shim is never unloaded, and at exit the runtime may have gone first.
void __hipUnregisterFatBinary(void***) {}

// Only `<<<...>>>` reaches these two, and the shim launches through `enqueue`.
hipError_t __hipPopCallConfiguration(dim3*, dim3*, size_t*, hipStream_t*) {
  return hipErrorNotSupported;
}

hipError_t hipLaunchKernel(const void*, dim3, dim3, void**, size_t, hipStream_t) {
  return hipErrorNotSupported;
}
}
