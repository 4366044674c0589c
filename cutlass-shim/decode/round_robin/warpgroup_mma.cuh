// One step's MMAs with wgmma, whose operand in registers is B. A warpgroup waits for them at once,
// and the others dequantise meanwhile.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "../../sm90/pipeline.cuh"
#include "shared_a.cuh"

namespace groupmm::decode::round_robin {

// Three consumer warpgroups have the registers for 128 rows. Four hide more of each other's waits.
template <int kWarpgroups>
struct WarpgroupMma {
  static constexpr const char* kArchitecture = "sm90";
  static constexpr bool kIsTall = kWarpgroups == 3;
  static constexpr int kWarpsTogether = 4, kMostWarps = kWarpgroups * kWarpsTogether;
  static constexpr int kBlockM = kIsTall ? 128 : 64, kStagesOfA = kIsTall ? 3 : 4,
                       kTeamWarps = kIsTall ? 2 : 1;
  static constexpr int kProducerRegisters = kIsTall ? 56 : 64,
                       kConsumerRegisters = kIsTall ? 152 : 104;
  static_assert(kProducerRegisters + kWarpgroups * kConsumerRegisters <=
                (kWarpgroups + 1) * GROUPMM_REGISTERS);

  // Lets wgmma see what this thread has written to shared memory.
  __device__ static void publish() { cutlass::arch::fence_view_async_shared(); }

  __device__ static void become_producer() {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
  }
  __device__ static void become_consumer() {
    cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
  }

  __device__ WarpgroupMma(int warp, int warps)
      : own_(1 + warp / kWarpsTogether), next_(own_ * kWarpsTogether == warps ? 1 : own_ + 1) {
    if (next_ == 1) pass_turn();
  }

  __device__ void skip() const {
    await_turn();
    pass_turn();
  }

  __device__ void finish() const {
    if (own_ == 1) await_turn();
  }

  template <class Config>
  __device__ __forceinline__ void multiply(StepOfB& b, uint32_t a, int rows,
                                           Accumulators<Config>& acc) const {
    using std::make_index_sequence;
    if (kIsTall && rows > 96) return issue(b, a, acc, make_index_sequence<kBlockM / 2>());
    if (rows <= 16) return issue(b, a, acc, make_index_sequence<16 / 2>());
    if (rows <= 32) return issue(b, a, acc, make_index_sequence<32 / 2>());
    if (!kIsTall || rows <= 64) return issue(b, a, acc, make_index_sequence<64 / 2>());
    if constexpr (kIsTall) issue(b, a, acc, make_index_sequence<96 / 2>());
  }

 private:
  // Warpgroups that share the tensor cores finish together, and then all dequantise together. So
  // with tall tiles they take turns.
  __device__ __forceinline__ void await_turn() const {
    if (kIsTall)
      asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(2 * sm90::kWarpgroupSize) : "memory");
  }

  __device__ __forceinline__ void pass_turn() const {
    if (kIsTall)
      asm volatile("bar.arrive %0, %1;" ::"r"(next_), "n"(2 * sm90::kWarpgroupSize) : "memory");
  }

  template <class Config, size_t... kLive>
  __device__ __forceinline__ void issue(StepOfB& b, uint32_t a, Accumulators<Config>& acc,
                                        std::index_sequence<kLive...>) const {
    using Input = typename Config::Input;
    using Shape = cute::Shape<cute::_64, cute::Int<2 * sizeof...(kLive)>, cute::_16>;
    using Atom = decltype(cute::GMMA::rs_op_selector<Input, Input, float, Shape>());
    cute::GmmaDescriptor rows;
    rows.bitfield.stride_byte_offset_ = kEightRowsBytes >> 4;
    rows.bitfield.layout_type_ = uint8_t(cute::GMMA::LayoutType::B128);
#pragma unroll
    for (int i = 0; i < 2 * kStepPairs; ++i) cute::warpgroup_fence_operand(b[i / 2][i % 2]);
    (cute::warpgroup_fence_operand(acc[kLive]), ...);
    await_turn();
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < kStepPairs; i += 2) {
      Atom::fma(b[i][0], b[i][1], b[i + 1][0], b[i + 1][1],
                sm90::advanced(rows, (a >> 4) + (place_in_a(0, i) >> 4)), acc[kLive]...);
    }
    cute::warpgroup_commit_batch();
    pass_turn();
    cute::warpgroup_wait<0>();
    (cute::warpgroup_fence_operand(acc[kLive]), ...);
  }

  const int own_, next_;  // named barriers
};

}  // namespace groupmm::decode::round_robin
