// The shim's one exported symbol. The CUDA runtime is linked in, so there is nothing to attach.
#include "entries.cuh"

extern "C" __attribute__((visibility("default"))) const gmm_shim* groupmm_shim_entry(void) {
  return groupmm::shim_table(CUDART_VERSION, nullptr);
}
