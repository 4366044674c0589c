// A shim reports failure by throwing. This is the one kind that a caller can recover from.
#pragma once

#include <stdexcept>

namespace groupmm {

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace groupmm
