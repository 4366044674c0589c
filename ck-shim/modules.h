// The shim's device code, loaded as modules on each device that uses it.
//
// The compiler would register it with the runtime, which then unpacks it for every visible GPU and
// fails, or crashes later, if one of them has no code. That is common with an integrated GPU.
#pragma once

#include "runtime.h"

namespace groupmm {

// Each takes the host's address of a kernel or variable, and finds it on the current device. The
// first call there loads all of the code, which is not allowed during a strict graph capture.
hipFunction_t find_kernel(const void* kernel);
void* find_variable(const void* variable);

}  // namespace groupmm
