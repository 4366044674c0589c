// The parameters and the launch that the tuned and fallback GEMM kernels share.
#pragma once

#include "epilogue.cuh"
#include "setup.cuh"

namespace groupmm {

struct GemmParams {
  TileScheduler tiles;
  Operand a, b;
  Output output;
  Scales scales;  // only FP8 has them
};

// The running kernel's parameters, through an address that is opaque to the compiler. It then loads
// them where they are used, and does not hold them all in registers from the kernel's start.
template <class Params = GemmParams>
__device__ inline const Params& reread_params() {
  auto address = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(address));
  return *(const Params*)address;
}

// For `for_each_tile`.
constexpr auto reread_scheduler = []() __device__ -> const TileScheduler& {
  return reread_params().tiles;
};

// Queues any set-up launches. A group's rows are shared among its tiles in multiples of
// `m_multiple`.
inline GemmParams prepare_gemm(const Job& job, int m_multiple) {
  const gmm_gemm& gemm = job.gemm();
  const Raggedness ragged = raggedness(gemm.form);
  Setup setup(job);
  GemmParams params{};
  params.a = setup.operand(gemm.a, ragged.a);
  params.b = setup.operand(gemm.b, ragged.b);
  params.output = setup.output();
  if (gemm.a.format.has_scales) params.scales = Scales::of(gemm);
  params.tiles = setup.finish({job.kernel.tile.m, job.kernel.tile.n, m_multiple});
  return params;
}

inline void launch_gemm(const Job& job, void (*kernel)(GemmParams), unsigned ctas_per_cu) {
  enqueue(job, kernel, {job.resident_ctas(ctas_per_cu), kThreads},
          prepare_gemm(job, job.kernel.tile.m));
}

}  // namespace groupmm
