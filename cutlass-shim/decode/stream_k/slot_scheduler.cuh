// Finds a layer's M-tiles from its ids, with no sort before it. Each CTA sorts the few slots
// itself.
#pragma once

#include "experts/slots.cuh"
#include "params.cuh"

namespace groupmm::decode::stream_k {

class SlotScheduler {
 public:
  static constexpr bool kReadsIds = true;
  static constexpr int kMostSlots = GMM_STREAM_K_MOST_SLOTS;

  // Until a warp's own copies start, memory would be idle. So as soon as the ids have arrived, each
  // warp has a piece of some slot's weights fetched into L2. The pieces are spread over the
  // weights.
  struct Prefetch {
    cutlass::FastDivmod slots;
    int64_t expert_bytes;
    int64_t stride;  // between pieces
    unsigned bytes;  // of a piece, or 0
  };

  struct Arguments {
    gmm_slots slots;
    cutlass::FastDivmod top_k;
    Prefetch prefetch;
    bool sums;  // whether A has a row for each slot and D for each token, or else the reverse
  };

  struct Storage {
    // A key is an expert and then a slot, so equal experts keep the order of their slots.
    alignas(16) int keys[kMostSlots];
    float weights[kMostSlots];
    int sorted[kMostSlots + 1];  // complemented unless the row begins an M-tile
    int first_rows[kMostSlots + 1];
    int m_tiles;
  };

  __host__ __device__ static int storage_bytes(const Arguments&) {
    return round_up<int>(sizeof(Storage), kVectorBytes);
  }

  // The whole CTA calls it. The ids are read once, so a race on them cannot lead it astray.
  __device__ SlotScheduler(const Arguments& arguments, const Params& params, char* shared)
      : arguments_(arguments), shared_(*reinterpret_cast<Storage*>(shared)) {
    const gmm_slots& slots = arguments.slots;
    const int count = slots.tokens * slots.top_k, padded = round_up(count, 4);
    for (int slot = threadIdx.x; slot < padded; slot += blockDim.x) {
      int place, expert = -1;
      const int token = arguments.top_k.divmod(place, slot);
      if (slot < count) {
        const float weight = arguments.sums ? experts::weight_of(slots.weights, token, place) : 0;
        expert = experts::expert_of(slots, token, place);
        shared_.weights[slot] = weight;
      }
      shared_.keys[slot] = (expert < 0 ? kElsewhere : expert * kMostSlots) + slot;
    }
    __syncthreads();
    if (arguments.prefetch.bytes > 0) prefetch(params);
    for (int slot = threadIdx.x; slot < count; slot += blockDim.x)
      place(slot, padded, params.tile_rows);
    __syncthreads();
    if (threadIdx.x < kWarpSize) list_m_tiles(count);
    __syncthreads();
  }

  __device__ int m_tiles() const { return shared_.m_tiles; }

  __device__ MTile m_tile(int index) const {
    const int first = shared_.first_rows[index];
    return {int(unsigned(shared_.sorted[first]) / kMostSlots), first,
            shared_.first_rows[index + 1] - first};
  }

  __device__ int row_of_a(int row) const {
    return sums() ? row_of_d(row) : arguments_.top_k.div(row_of_d(row));
  }

  __device__ int row_of_d(int row) const {
    const int key = shared_.sorted[row];
    return (key ^ key >> 31) & (kMostSlots - 1);
  }

  __device__ bool sums() const { return arguments_.sums; }
  __device__ const gmm_slots& slots() const { return arguments_.slots; }
  __device__ bool is_local(int slot) const { return shared_.keys[slot] < kElsewhere; }
  __device__ float weight(int slot) const { return shared_.weights[slot]; }

 private:
  static constexpr int kElsewhere = 1 << 30;

  __device__ void prefetch(const Params& params) const {
    const Prefetch& plan = arguments_.prefetch;
    int slot;
    const int turn = plan.slots.divmod(slot, blockIdx.x * params.warps + threadIdx.x / kWarpSize);
    const int key = shared_.keys[slot];
    if (key >= kElsewhere) return;
    // Two tokens may have the same expert, so their pieces differ.
    const int piece = turn * slots().tokens + arguments_.top_k.div(slot);
    const char* const first = static_cast<const char*>(params.b.first.data) +
                              unsigned(key) / kMostSlots * plan.expert_bytes + piece * plan.stride;
    for (unsigned byte = lane() * kLineBytes; byte < plan.bytes; byte += kWarpSize * kLineBytes) {
      prefetch_to_l2(first + byte);
    }
  }

  __device__ void place(int slot, int padded, const cutlass::FastDivmod& tile_rows) const {
    const int key = shared_.keys[slot], first_key = key - slot;
    unsigned row = 0, first_row = 0;
#pragma unroll 2
    for (int i = 0; i < padded; i += 4) {
      const int4 four = reinterpret_cast<const int4&>(shared_.keys[i]);
      for (const int other : {four.x, four.y, four.z, four.w}) {
        row += unsigned(other - key) >> 31;
        first_row += unsigned(other - first_key) >> 31;
      }
    }
    shared_.sorted[row] = tile_rows.rem(row - first_row) == 0 ? key : ~key;
  }

  // The list ends at the first row whose expert is elsewhere, or past the last row.
  __device__ void list_m_tiles(int count) const {
    int listed = 0, local = 0;
#pragma unroll 1
    for (int row = lane(); row - lane() <= count; row += kWarpSize) {
      const int key = row < count ? shared_.sorted[row] : row == count ? kElsewhere : -1;
      const unsigned begins = __ballot_sync(kAllLanes, key >= 0);
      if (key >= 0) shared_.first_rows[listed + __popc(begins & ((1u << lane()) - 1))] = row;
      listed += __popc(begins);
      local += __popc(__ballot_sync(kAllLanes, unsigned(key) < kElsewhere));
    }
    if (lane() == 0) shared_.m_tiles = local;
  }

  const Arguments& arguments_;
  Storage& shared_;
};

}  // namespace groupmm::decode::stream_k
