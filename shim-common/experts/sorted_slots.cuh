// A layer's few slots in the order of their experts, and their M-tiles. Each CTA of a slot GEMM
// makes its own in shared memory, so no launch comes first.
#pragma once

#include "slots.cuh"

namespace groupmm::experts {

class SortedSlots {
 public:
  static constexpr int kMost = GMM_STREAM_K_MOST_SLOTS;

  // The whole CTA calls `read` and then `sort`. The ids are read once, so a race on them cannot
  // lead it astray. `token_of` divides a slot by `top_k`.
  template <class TokenOf>
  __device__ __forceinline__ void read(const gmm_slots& slots, bool with_weights,
                                       TokenOf token_of) {
    const int count = slots_of(slots);
    for (int slot = threadIdx.x; slot < round_up(count, 4); slot += blockDim.x) {
      const int token = token_of(slot), place = slot - token * slots.top_k;
      int expert = -1;
      if (slot < count) {
        const float weight = with_weights ? weight_of(slots.weights, token, place) : 0;
        expert = experts::expert_of(slots, token, place);
        weights_[slot] = weight;
      }
      keys_[slot] = (expert < 0 ? kElsewhere : expert * kMost) + slot;
    }
    __syncthreads();
  }

  // `begins_m_tile` says whether the row that has this index among its expert's does so.
  template <class BeginsMTile>
  __device__ __forceinline__ void sort(int count, BeginsMTile begins_m_tile) {
    for (int slot = threadIdx.x; slot < count; slot += blockDim.x) {
      const int key = keys_[slot], first_key = key - slot;
      unsigned row = 0, first_row = 0;
#pragma unroll 2
      for (int i = 0; i < count; i += 4) {
        const int4 four = reinterpret_cast<const int4&>(keys_[i]);
        for (const int other : {four.x, four.y, four.z, four.w}) {
          row += unsigned(other - key) >> 31;
          first_row += unsigned(other - first_key) >> 31;
        }
      }
      sorted_[row] = begins_m_tile(row - first_row) ? key : ~key;
    }
    __syncthreads();
    if (threadIdx.x < kWarpSize) list_m_tiles(count);
    __syncthreads();
  }

  // These need only `read`.
  __device__ bool is_local(int slot) const { return keys_[slot] < kElsewhere; }
  __device__ unsigned expert_of(int slot) const { return unsigned(keys_[slot]) / kMost; }
  __device__ float weight(int slot) const { return weights_[slot]; }

  __device__ int m_tiles() const { return m_tiles_; }

  // One past the last M-tile, it is where that one ends.
  __device__ int first_row(int m_tile) const { return first_rows_[m_tile]; }

  // Of the first row of an M-tile.
  __device__ int expert_at(int row) const { return unsigned(sorted_[row]) / kMost; }

  __device__ int slot_at(int row) const {
    const int key = sorted_[row];
    return (key ^ key >> 31) & (kMost - 1);
  }

 private:
  static constexpr int kElsewhere = 1 << 30;

  // The list ends at the first row whose expert is elsewhere, or past the last row.
  __device__ void list_m_tiles(int count) {
    int listed = 0, local = 0;
#pragma unroll 1
    for (int row = lane(); row - lane() <= count; row += kWarpSize) {
      const int key = row < count ? sorted_[row] : row == count ? kElsewhere : -1;
      const Lanes begins = lanes_with(key >= 0);
      if (key >= 0) first_rows_[listed + count_of(begins & ((Lanes(1) << lane()) - 1))] = row;
      listed += count_of(begins);
      local += count_of(lanes_with(unsigned(key) < kElsewhere));
    }
    if (lane() == 0) m_tiles_ = local;
  }

  // A key is an expert and then a slot, so equal experts keep the order of their slots.
  alignas(16) int keys_[kMost];
  float weights_[kMost];
  int sorted_[kMost + 1];  // complemented unless the row begins an M-tile
  int first_rows_[kMost + 1];
  int m_tiles_;
};

}  // namespace groupmm::experts
