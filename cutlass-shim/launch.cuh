// Launches kernels with programmatic dependent launch (PDL), so that each starts up while the one
// before it still runs.
#pragma once

#include "job.h"

// Kernel parameters that are read where they lie, and never copied to a thread's own memory.
#define GROUPMM_GRID_CONSTANT const __grid_constant__

namespace groupmm {

// A launch copies all of its parameters, used or not, so uploads come in three sizes. The largest
// is the most that fits CUDA's limit of 32,764 bytes.
constexpr size_t kSmallUpload = 2048, kMediumUpload = 8192, kLargeUpload = 32640;

// The most that a kernel uploads for one matrix of a list.
constexpr size_t kListEntryBytes = sizeof(CUtensorMap);

// Every kernel of a job calls this before it touches what the one before it may write or read.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel begin its start-up. It still waits for all of this kernel's writes.
__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Called after writing tables, which may hold tensor maps.
__device__ inline void publish_tables() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
#endif
}

template <class Params>
void enqueue(Stream stream, void (*kernel)(Params), Grid grid, const Params& params,
             bool uses_pdl = false) {
  cudaLaunchAttribute attributes[2]{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = uses_pdl;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  const unsigned used = grid.cluster > 1 ? 2 : uses_pdl;
  const cudaLaunchConfig_t config{
      {grid.ctas, grid.grid_y}, grid.threads, grid.shared_bytes, stream, attributes, used};
  void* arguments[] = {const_cast<Params*>(&params)};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments),
        "launching a kernel");
}

template <class Params>
void enqueue(const Job& job, void (*kernel)(Params), Grid grid, const Params& params) {
  // Code built for older architectures has no wait in it, so it must not start early.
  const bool waits = job.kernel.first_architecture_id >= 90;
  // Destroying a running graph that has programmatic edges can hang the driver.
  const bool uses_pdl = waits && (job.queue.keeps_programmatic_edges || !job.is_capturing());
  enqueue(job.stream(), kernel, grid, params, uses_pdl);
}

// Where a `__device__` variable lies on the current device.
inline void* find_variable(const void* variable) {
  void* address;
  check(cudaGetSymbolAddress(&address, variable), "finding a variable");
  return address;
}

// CUDA loads a kernel at its first use, which may wait for the device. This does it now.
template <class Params>
void preload(void (*kernel)(Params)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
}

}  // namespace groupmm
