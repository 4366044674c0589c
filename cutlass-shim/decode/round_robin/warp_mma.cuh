// One step's MMAs with mma.sync, on any GPU from sm80 on.
#pragma once

#include "shared_a.cuh"

namespace groupmm::decode::round_robin {

struct WarpMma {
  static constexpr const char* kArchitecture = "sm80";
  static constexpr int kBlockM = 64, kMostWarps = 8, kWarpsTogether = 1, kStagesOfA = 3,
                       kTeamWarps = 2;

  __device__ static void publish() {}
  __device__ static void become_producer() {}
  __device__ static void become_consumer() {}

  __device__ WarpMma(int /*warp*/, int /*warps*/)
      : own_(place_in_a(unsigned(lane()) % 8, unsigned(lane()) / 8)) {}
  __device__ void skip() const {}
  __device__ void finish() const {}

  // Skips the MMAs that lie past the tile's rows.
  template <class Config>
  __device__ __forceinline__ void multiply(const StepOfB& b, uint32_t a, int rows,
                                           Accumulators<Config>& acc) const {
    const uint32_t own = a + own_;
    if (rows <= kMmaRows) return add<1>(b, own, 0, acc);
#pragma unroll
    for (int m = 0; m < Config::kMmasM; m += 2) {
      if (m > 0 && m * kMmaRows >= rows) break;
      add<2>(b, own, m, acc);
    }
  }

 private:
  template <int kMmasM, class Config>
  __device__ __forceinline__ static void add(const StepOfB& b, uint32_t own, int first,
                                             Accumulators<Config>& acc) {
#pragma unroll
    for (int j = 0; j < kLaneVectors; ++j) {
#pragma unroll
      for (int m = first; m < first + kMmasM; ++m) {
        sm80::Fragment pairs;
        read_fragment((own ^ j % 2 * kLineBytes / 2) + j / 2 * kAtomBytes + m * kEightRowsBytes,
                      pairs);
        for (int i = 0; i < 2; ++i) {
          mma_step<typename Config::Input>(b, 2 * j + i, pairs[2 * i], pairs[2 * i + 1],
                                           acc.values[m][0]);
        }
      }
    }
  }

  const uint32_t own_;  // what this lane names for ldmatrix
};

}  // namespace groupmm::decode::round_robin
