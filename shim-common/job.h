// One call from the core, as a kernel's host code sees it.
#pragma once

#include <optional>

#include "capture.h"
#include "flags.cuh"

namespace groupmm {

struct Job {
  const gmm_launch& launch;
  const gmm_kernel& kernel;
  gmm_queue queue;
  bool skips_zero_k_tiles = false;  // whether nothing reads the output of a group with K = 0
  // If set, a group begins no earlier than its entry in this table on the device, which leaves
  // gaps.
  const int* starts = nullptr;

  // The runtime's answers, so that a job of several launches asks for each only once.
  mutable struct {
    std::optional<bool> is_capturing;
    unsigned* bad_offsets_flag;
  } known{};

  const gmm_gemm& gemm() const { return launch.work.gemm; }
  Stream stream() const { return static_cast<Stream>(queue.stream); }

  bool is_capturing() const {
    if (!known.is_capturing) known.is_capturing = groupmm::is_capturing(stream());
    return *known.is_capturing;
  }

  unsigned* bad_offsets_flag() const {
    if (!known.bad_offsets_flag) known.bad_offsets_flag = groupmm::bad_offsets_flag(queue.device);
    return known.bad_offsets_flag;
  }

  // The size of a persistent grid. Two CTAs may land on two SMs, so a call that is limited to some
  // SMs gets one CTA for each.
  unsigned resident_ctas(unsigned per_sm) const {
    return launch.sms * (launch.is_sm_limited ? 1 : per_sm);
  }
};

struct Grid {
  unsigned ctas, threads;
  size_t shared_bytes = 0;
  // Only NVIDIA's kernels use these: the grid's second dimension, and the CTAs of a cluster.
  unsigned grid_y = 1, cluster = 1;
};

}  // namespace groupmm
