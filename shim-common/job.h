// One call from the core, as a kernel's host code sees it.
#pragma once

#include "runtime.h"

namespace groupmm {

struct Job {
  const gmm_launch& launch;
  const gmm_kernel& kernel;
  gmm_queue queue;
  bool skips_zero_k_tiles = false;  // since nothing reads them

  Stream stream() const { return static_cast<Stream>(queue.stream); }

  // A persistent grid. Two blocks may land on two SMs, so a limited call gets one block for each.
  unsigned resident_ctas(unsigned per_sm) const {
    return launch.sms * (launch.shares_sms ? 1 : per_sm);
  }
};

struct Grid {
  unsigned ctas, threads;
  size_t shared_bytes = 0;
  // Only NVIDIA's kernels use these: a second dimension, and the blocks of a cluster.
  unsigned ctas_down = 1, cluster = 1;
};

}  // namespace groupmm
