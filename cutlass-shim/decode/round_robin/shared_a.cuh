// The pipeline of A, which all of a CTA's warps share. A stage is one step of the tile's rows.
//
// Teams of producer warps take the steps in turn. A team gathers its step's rows with cp.async, and
// then puts K in the order in which B is dequantised. It does that in place, since wgmma reads A
// straight from shared memory. It has no other step under way, which its proxy fence could wait
// for.
#pragma once

#include "../stream_k/dequantizer.cuh"
#include "barrier.cuh"
#include "small_m_mma.cuh"

namespace groupmm::decode::round_robin {

using namespace stream_k;

constexpr int kProducerWarps = 4;

// wgmma's 128-byte swizzle. Each 8 rows have their first 8 vectors, and then their second 8.
constexpr int kAtomBytes = kMmaRows * kLineBytes, kEightRowsBytes = kMmaRows * kRowBytes;

__device__ inline uint32_t place_in_a(unsigned row, unsigned vector) {
  return row / 8 * kEightRowsBytes + vector / 8 * kAtomBytes + row % 8 * kLineBytes +
         (vector ^ row) % 8 * kVectorBytes;
}

template <int kCount>
struct Barriers {
  Barrier full[kCount], empty[kCount];

  // The whole CTA calls it, and then needs a barrier.
  __device__ void init(int team_warps, int consumer_warps) {
    if (threadIdx.x > 0) return;
    for (int i = 0; i < kCount; ++i) {
      full[i].init(team_warps);
      empty[i].init(consumer_warps);
    }
  }
};

// Each warp has one, and visits every step of the CTA's tiles in its role.
template <class Config>
class SharedA {
  static constexpr int kCount = Config::Mma::kStagesOfA;
  static constexpr int kTeamWarps = Config::Mma::kTeamWarps, kTeams = kProducerWarps / kTeamWarps;
  static_assert(kTeams <= kCount, "a team must not be two phases ahead of a barrier");
  // A team's warps take a tile's rows in turn, 8 at a time.
  static constexpr int kTurnRows = kTeamWarps * kMmaRows, kTurns = Config::kBlockM / kTurnRows;

 public:
  __device__ SharedA(const Params& params, Barriers<kCount>& barriers, char* stages)
      : params_(params), barriers_(barriers), stages_(__cvta_generic_to_shared(stages)) {}

  __device__ __forceinline__ void produce(const typename Config::Scheduler& scheduler,
                                          const Tiles& tiles, int warp) {
    const int first_row = warp % kTeamWarps * kMmaRows;
    advance(warp / kTeamWarps);
    int k = warp / kTeamWarps * kStepK;
#pragma unroll 1
    for (Cursor at{}; at.tile < tiles.with_part(); ++at.tile, k -= round_up(params_.k, kStepK)) {
      at.find<Config>(params_, scheduler, tiles);
      const int rows = sm80::uniform(at.m_tile.rows - first_row);
      int sources[2 * kTurns];
#pragma unroll
      for (int i = 0; i < 2 * kTurns; ++i) {
        const int row = i / 2 * kTurnRows + i % 2 * 4 + thread_index() / 8 % 4;
        sources[i] = row < rows ? scheduler.row_of_a(at.m_tile.first_row + first_row + row) : -1;
      }
#pragma unroll 1
      for (; k < params_.k; k += kTeams * kStepK, advance(kTeams)) {
        barriers_.empty[index_].wait(phase_ ^ 1);
        gather(stage() + first_row * kRowBytes, sources, rows, k);
        cutlass::arch::cp_async_wait<0>();
        permute(stage() + first_row * kRowBytes, rows);
        Config::Mma::publish();
        barriers_.full[index_].arrive();
      }
    }
  }

  // Calls `use` with the address of the next stage in shared memory.
  template <class Use>
  __device__ __forceinline__ void consume(Use use) {
    barriers_.full[index_].wait(phase_);
    use(stage());
    barriers_.empty[index_].arrive();
    advance(1);
  }

 private:
  // What lies past K is zero-filled. Rows past the tile's keep what they held, which reaches no
  // accumulator that is stored.
  __device__ __forceinline__ void gather(uint32_t to, const int (&sources)[2 * kTurns], int rows,
                                         int first_k) const {
    constexpr int kVectorK = kStepK / kRowVectors;
    const unsigned vector = unsigned(lane()) % 8, row = unsigned(lane()) / 8;
    const int k = first_k + vector * kVectorK;
    const char* const origin = small_m::opaque(params_.a + 2u * k);
#pragma unroll
    for (int i = 0; i < 2 * kTurns; ++i) {
      if (i % 2 == 0 && i / 2 * kTurnRows >= rows) break;
      const char* const from = strided_at(origin, params_.a_ld_bytes, small_m::opaque(sources[i]));
      const uint32_t own =
          (to + place_in_a(row + i % 2 * 4, vector) & INT32_MAX) + i / 2 * kTurnRows * kRowBytes;
      copy_row_of_a(own, from, sources[i], k, params_.k);
      copy_row_of_a(own + kAtomBytes, from + kLineBytes, sources[i], k + kStepK / 2, params_.k);
    }
    cutlass::arch::cp_async_fence();
  }

  // Vector `4 * j + i` gets pair `i` of the vectors `j`, `j + 4`, `j + 8` and `j + 12`.
  __device__ __forceinline__ static void permute(uint32_t first, int rows) {
    const unsigned row = unsigned(lane()) % 8, j = unsigned(lane()) / 8;
    uint32_t read = first + place_in_a(row, j), write = first + place_in_a(row, 4 * j);
    __syncwarp();
#pragma unroll 1
    for (; rows > 0;
         rows -= kTurnRows, read += kTurnRows * kRowBytes, write += kTurnRows * kRowBytes) {
      uint4 from[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        from[i] = in_shared<uint4>((read ^ i % 2 * kLineBytes / 2) + i / 2 * kAtomBytes);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        in_shared<uint4>(write ^ i * kVectorBytes) = {pair_up(from[0], i), pair_up(from[1], i),
                                                      pair_up(from[2], i), pair_up(from[3], i)};
      }
    }
  }

  __device__ uint32_t stage() const { return stages_ + index_ * params_.tile_rows * kRowBytes; }

  __device__ void advance(int steps) {
    if ((index_ += steps) >= kCount) {
      index_ -= kCount;
      phase_ ^= 1;
    }
  }

  const Params& params_;
  Barriers<kCount>& barriers_;
  const uint32_t stages_;
  int index_ = 0, phase_ = 0;
};

}  // namespace groupmm::decode::round_robin
