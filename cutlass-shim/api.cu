// The shim's one exported symbol. The CUDA runtime is linked in, so there is nothing to attach.
#include "entries.cuh"

namespace groupmm {
namespace {

gmm_status largest_cluster(gmm_queue queue, uint32_t* ctas, gmm_error* error) {
  return on(queue, error, [&](Stream) { *ctas = largest_cluster_in_context(); });
}

}  // namespace
}  // namespace groupmm

extern "C" __attribute__((visibility("default"))) const gmm_shim* groupmm_shim_entry(void) {
  return groupmm::shim_table(CUDART_VERSION, nullptr, groupmm::largest_cluster);
}
