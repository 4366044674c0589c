#include "imports.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace groupmm {
namespace {

template <class Function>
void look_up(void* library, Function& function, const std::string& name) {
  function = reinterpret_cast<Function>(dlsym(library, name.c_str()));
  if (!function) throw std::runtime_error("libamdhip64 lacks " + name + "; update ROCm");
}

}  // namespace

void attach_runtime(void* library) {
#define GROUPMM_LOOK_UP(name, ...) look_up(library, name, #name);
  GROUPMM_IMPORTS(GROUPMM_LOOK_UP)
  GROUPMM_LOOK_UP(hipGetErrorString)
  GROUPMM_LOOK_UP(hipGetDevicePropertiesR0600)
}

}  // namespace groupmm
