// What Hopper's FP8 kernels share: their warps' roles, and their description.
#pragma once

#include "../roles.cuh"
#include "epilogue.cuh"
#include "mainloop.cuh"

namespace groupmm::sm90::fp8 {

struct Arguments {
  Params params;
  Scales scales;
};

// The whole kernel. `run_consumer` takes the consumer's number.
template <class Storage, class RunConsumer>
__device__ __forceinline__ void run_cta(const Arguments& arguments, RunConsumer run_consumer) {
  constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;
  static_assert(kFitsRegisterFile<kProducerRegisters, kConsumerRegisters, kConsumerRegisters>);
  Storage& shared = enter_cta<Storage>(arguments.params, {/*warps=*/1, /*arrivals=*/kWarpSize});
  const int warpgroup = my_warpgroup();
  if (is_producer(warpgroup)) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    run_producer<e4m3, Major::K, Major::K>(arguments.params, shared, [&] {
      StoreWarp(arguments.params, arguments.scales, shared).run();
    });
  } else {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
    run_consumer(shared, warpgroup - 1);
  }
  leave_cta();
}

inline Kernel describe(const char* variant, int rows) {
  Kernel kernel = describe_dense<e4m3>(variant, rows);
  kernel.features =
      GMM_TAKES_RAGGED_ROWS | GMM_TAKES_OPERAND_LISTS | GMM_TAKES_BIAS | GMM_TAKES_NARROW_SCALES;
  kernel.a.layout = GMM_ROW_MAJOR;
  kernel.b.layout = GMM_COLUMN_MAJOR;
  return kernel;
}

}  // namespace groupmm::sm90::fp8
