// The shim's one exported symbol. It links no runtime: the core finds one and attaches it.
#include "entries.cuh"

namespace groupmm {
namespace {

// This holds whichever headers built the shim. HIP 6.0 ignores the relaxed capture mode, which a
// self-test needs in order to wait for its own stream.
constexpr uint32_t kOldestRuntime = 6010;

gmm_status attach(void* runtime, gmm_error* error) {
  return guarded(error, [&] { attach_runtime(runtime); });
}

}  // namespace
}  // namespace groupmm

extern "C" __attribute__((visibility("default"))) const gmm_shim* groupmm_shim_entry(void) {
  return groupmm::shim_table(groupmm::kOldestRuntime, groupmm::attach, nullptr);
}
