// What every product kernel takes, and its launch.
#pragma once

#include "epilogue.cuh"
#include "setup.cuh"

namespace groupmm {

struct ProductParams {
  TileScheduler tiles;
  Operand a, b;
  Output output;
  Scales scales;  // only FP8 has them
};

// The running kernel's parameters, at an address that the compiler cannot trace. So it reads them
// here, and does not hold them all in registers from the kernel's start.
template <class Params = ProductParams>
__device__ inline const Params& reread_params() {
  auto address = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(address));
  return *(const Params*)address;
}

inline void launch_product(const Job& job, void (*kernel)(ProductParams), unsigned blocks_per_cu) {
  const Raggedness ragged = raggedness(job.launch.form);
  const int rows = job.kernel.tile_m, cols = job.kernel.tile_n;
  Setup setup(job);
  ProductParams params{};
  params.a = setup.operand(job.launch.a, ragged.a);
  params.b = setup.operand(job.launch.b, ragged.b);
  params.output = setup.output();
  if (job.launch.scales) params.scales = Scales::of(job.launch);
  params.tiles = setup.finish({rows, cols, rows});
  enqueue(job, kernel, {job.resident_ctas(blocks_per_cu), kThreads}, params);
}

}  // namespace groupmm
