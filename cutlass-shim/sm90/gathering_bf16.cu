// Each type has a file, so that they compile in parallel.
// build: target=sm90a registers=168
#include "gathering.cuh"

namespace groupmm::sm90::gathering {
const Registration registration({.order = 22, .run_on_hardware = {90}, .kernels = kernels<bf16>});
}  // namespace groupmm::sm90::gathering
