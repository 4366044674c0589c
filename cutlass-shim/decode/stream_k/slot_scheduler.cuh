// Finds a layer's M-tiles from its ids, with no sort before it. Each CTA sorts the few slots
// itself.
#pragma once

#include "experts/sorted_slots.cuh"
#include "params.cuh"

namespace groupmm::decode::stream_k {

class SlotScheduler {
 public:
  static constexpr bool kReadsIds = true;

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

  using Storage = experts::SortedSlots;

  __host__ __device__ static int storage_bytes(const Arguments&) {
    return round_up<int>(sizeof(Storage), kVectorBytes);
  }

  // The whole CTA calls it.
  __device__ SlotScheduler(const Arguments& arguments, const Params& params, char* shared)
      : arguments_(arguments), shared_(*reinterpret_cast<Storage*>(shared)) {
    shared_.read(arguments.slots, arguments.sums,
                 [&](int slot) { return arguments.top_k.div(slot); });
    if (arguments.prefetch.bytes > 0) prefetch(params);
    shared_.sort(experts::slots_of(arguments.slots),
                 [&](int row) { return params.tile_rows.rem(row) == 0; });
  }

  __device__ int m_tiles() const { return shared_.m_tiles(); }

  __device__ MTile m_tile(int index) const {
    const int first = shared_.first_row(index);
    return {shared_.expert_at(first), first, shared_.first_row(index + 1) - first};
  }

  __device__ int row_of_a(int row) const {
    return sums() ? row_of_d(row) : arguments_.top_k.div(row_of_d(row));
  }

  __device__ int row_of_d(int row) const { return shared_.slot_at(row); }

  __device__ bool sums() const { return arguments_.sums; }
  __device__ const gmm_slots& slots() const { return arguments_.slots; }
  __device__ bool is_local(int slot) const { return shared_.is_local(slot); }
  __device__ float weight(int slot) const { return shared_.weight(slot); }

 private:
  __device__ void prefetch(const Params& params) const {
    const Prefetch& plan = arguments_.prefetch;
    int slot;
    const int turn = plan.slots.divmod(slot, blockIdx.x * params.warps + threadIdx.x / kWarpSize);
    if (!shared_.is_local(slot)) return;
    // Two tokens may have the same expert, so their pieces differ.
    const int piece = turn * slots().tokens + arguments_.top_k.div(slot);
    const char* const first = static_cast<const char*>(params.b.first.data) +
                              shared_.expert_of(slot) * plan.expert_bytes + piece * plan.stride;
    for (unsigned byte = lane() * kLineBytes; byte < plan.bytes; byte += kWarpSize * kLineBytes) {
      prefetch_to_l2(first + byte);
    }
  }

  const Arguments& arguments_;
  Storage& shared_;
};

}  // namespace groupmm::decode::stream_k
