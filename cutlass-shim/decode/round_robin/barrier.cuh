// An mbarrier in a CTA's own shared memory. CUTLASS's needs Hopper, and this one only sm80.
#pragma once

#include "warp.cuh"

namespace groupmm::decode::round_robin {

class Barrier {
 public:
  // Each lane of so many warps arrives for itself, which racecheck can follow.
  __device__ void init(int warps) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(warps * kWarpSize)
                 : "memory");
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address())
                 : "memory");
  }

  __device__ __forceinline__ void wait(int phase) const {
    asm volatile(
        "{ .reg .pred is_over;\n"
        "again:\n"
#if __CUDA_ARCH__ >= 900
        "  mbarrier.try_wait.parity.shared.b64 is_over, [%0], %1;\n"
#else
        "  mbarrier.test_wait.parity.shared.b64 is_over, [%0], %1;\n"
        "  @!is_over nanosleep.u32 20;\n"
#endif
        "  @!is_over bra again; }" ::"r"(address()),
        "r"(phase)
        : "memory");
  }

 private:
  __device__ uint32_t address() const { return __cvta_generic_to_shared(&state_); }

  uint64_t state_;
};

}  // namespace groupmm::decode::round_robin
