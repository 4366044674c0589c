// Launching a chain of kernels so that each starts up while the one before it still runs.
#pragma once

#include "runtime.h"

namespace groupmm {

// One call from the core, as a kernel's host code sees it.
struct Job {
  const gmm_launch& launch;
  const gmm_kernel& kernel;
  cudaStream_t stream;

  // A persistent grid. Two blocks may land on two SMs, so a limited call gets one block for each.
  unsigned resident_blocks(unsigned per_sm) const {
    return launch.sms * (launch.shares_sms ? 1 : per_sm);
  }
};

// Every kernel that `enqueue` launches calls this before it touches global memory.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel begin its start-up. It still waits for all of this kernel's writes.
__device__ inline void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

struct Grid {
  unsigned blocks, threads;
  size_t shared_bytes = 0;
};

template <class Params>
void enqueue(const Job& job, void (*kernel)(Params), Grid grid, const Params& params) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  // Code built for older architectures has no wait in it, so it must not start early.
  const unsigned attributes = job.kernel.first_architecture_id >= 90;
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, grid.shared_bytes,
                                  job.stream,  &overlap,     attributes};
  void* arguments[] = {const_cast<Params*>(&params)};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments),
        "launching a kernel");
}

// CUDA loads a kernel at its first use, which may wait for the device. This does it now.
template <class Params>
void preload(void (*kernel)(Params)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
}

}  // namespace groupmm
