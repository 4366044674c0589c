// Launching a chain of kernels. On HIP each one starts when the one before it has finished.
#pragma once

#include "job.h"
#include "modules.h"

// CUDA's `__grid_constant__`. On HIP, constant kernel parameters are always read in place.
#define GROUPMM_GRID_CONSTANT const

namespace groupmm {

// A launch copies all of its parameters, used or not, so uploads come in three sizes. The largest
// fits HIP's limit of 4 KiB together with the runtime's 256 hidden bytes.
constexpr size_t kSmallUpload = 512, kMediumUpload = 2048, kLargeUpload = 3712;

// The most that a launch uploads for one matrix of a list.
constexpr size_t kListEntryBytes = sizeof(gmm_matrix);

// HIP has no programmatic dependent launch (PDL), so the stream's order is enough.
__device__ inline void pdl_wait() {}
__device__ inline void pdl_launch_dependents() {}
__device__ inline void publish_tables() {}

template <class Params>
void enqueue(Stream stream, void (*kernel)(Params), Grid grid, const Params& params) {
  void* arguments[] = {const_cast<Params*>(&params)};
  check(hipModuleLaunchKernel(find_kernel(reinterpret_cast<const void*>(kernel)), grid.ctas, 1, 1,
                              grid.threads, 1, 1, grid.shared_bytes, stream, arguments, nullptr),
        "launching a kernel");
}

template <class Params>
void enqueue(const Job& job, void (*kernel)(Params), Grid grid, const Params& params) {
  enqueue(job.stream(), kernel, grid, params);
}

// A kernel is loaded at its first use, which may wait for the device. This does it now.
template <class Params>
void preload(void (*kernel)(Params)) {
  find_kernel(reinterpret_cast<const void*>(kernel));
}

}  // namespace groupmm
