// A stable counting sort of slots by expert. A weight gradient sums rows in their order, so that
// must not be left to chance.
//
// The slots are divided into parts. A CTA ranks each slot among its part's slots of the same
// expert, one CTA turns the parts' counts into first rows, and a slot's row is that plus its rank.
#include "auxiliary.cuh"
#include "groups.cuh"

namespace groupmm::experts {
namespace {

constexpr int kSorters = 512, kWarps = kSorters / kWarpSize;

// A small sort keeps so many slots in each thread's registers, and the counts of so many experts in
// shared memory.
constexpr int kMostKeptSlots = 4, kKeptExperts = 512;

// An expert's number is compared this many bits at a time, and has at most so many.
constexpr int kBitsAtOnce = 4, kMostBits = 32;

enum Phase : unsigned { kRank = 1, kScan = 2, kPlace = 4 };

struct Params {
  gmm_route sort;
  unsigned phases;

  // The caller's ids are read once, so rows and counts agree even if it changes them meanwhile.
  __device__ int& expert_of(int slot) const {
    return sort.counts[int64_t(sort.routing.experts) * sort.parts + slot];
  }
  __device__ int first_slot(int part) const {
    return min(slots_of(sort.routing), part * ceil_div(slots_of(sort.routing), sort.parts));
  }
};

// One for each expert and part.
struct Counts {
  int* all;
  int parts;

  __device__ int& of(int expert, int part) const { return all[expert * parts + part]; }

  __device__ void clear(int experts, int part) const {
    for (int expert = threadIdx.x; expert < experts; expert += kSorters) of(expert, part) = 0;
  }
};

// Writes to one of the caller's tables, if it has that one.
__device__ inline void report(const gmm_matrix& table, int row, int col, int value) {
  if (table.data) *element_at<int>(table, row, col) = value;
}

// Negative if the slot gets no row.
__device__ inline int sorted_expert(const gmm_route& sort, int expert) {
  return expert < 0 && sort.routing.experts > sort.slots.experts ? sort.slots.experts : expert;
}

// How many earlier threads have the same key, which is under `1 << bits`. Each warp publishes one
// vote for each bit, so a thread compares its key with a whole warp's at once.
__device__ __forceinline__ int equals_before(unsigned key, int bits) {
  alignas(kVectorBytes) __shared__ Lanes votes[kWarps][kMostBits];
  const int warp = threadIdx.x / kWarpSize;
  for (int bit = 0; bit < round_up(bits, kBitsAtOnce); ++bit) {
    const Lanes vote = lanes_with(key >> bit & 1);
    if (lane() == 0) votes[warp][bit] = vote;
  }
  __syncthreads();
  Lanes equal[kWarps];
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    equal[other] = other < warp ? ~Lanes(0) : other == warp ? (Lanes(1) << lane()) - 1 : 0;
  }
#pragma unroll 1
  for (int first = 0; first < bits; first += kBitsAtOnce) {
#pragma unroll
    for (int i = 0; i < kWarps * kBitsAtOnce; ++i) {
      const int other = i / kBitsAtOnce, bit = first + i % kBitsAtOnce;
      equal[other] &= votes[other][bit] ^ (Lanes(key >> bit & 1) - 1);
    }
  }
  int count = 0;
#pragma unroll
  for (const Lanes lanes : equal) count += count_of(lanes);
  return count;
}

// The whole CTA calls it with the experts of a part's next slots, and each thread gets its rank.
__device__ __forceinline__ int rank_of(int expert, int experts, const Counts& counts, int part) {
  const int before = equals_before(expert + 1, 32 - __clz(experts));
  const int rank = expert < 0 ? -1 : counts.of(expert, part) + before;
  __syncthreads();
  if (expert >= 0) atomicAdd(&counts.of(expert, part), 1);
  return rank;
}

// Each count becomes the sum of those before it.
__device__ __forceinline__ void scan_counts(const gmm_route& sort, const Counts& counts) {
  __shared__ int warp_sums[kWarps];
  const gmm_routing& routing = sort.routing;
  const int length = routing.experts * counts.parts, warp = threadIdx.x / kWarpSize;
  const gmm_matrix all{counts.all, 0, 1};
  int total = 0;
  for (int first = 0; first < length; first += kSorters * kVectorCols) {
    const int at = first + threadIdx.x * kVectorCols;
    Vector<int> vector = load<int>(all, 0, at, length - at);
    int own = 0;
#pragma unroll
    for (const int count : vector.words) own += count;
    int next = scan_warp(own, [](int a, int b) { return a + b; });
    if (lane() == kWarpSize - 1) warp_sums[warp] = next;
    __syncthreads();
    next += total - own;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      next += i < warp ? warp_sums[i] : 0;
      total += warp_sums[i];
    }
#pragma unroll
    for (uint32_t& word : vector.words) {
      next += word;
      word = next - word;
    }
    store(all, 0, at, length - at, vector);
    __syncthreads();
  }
  for (int expert = threadIdx.x; expert <= routing.experts; expert += kSorters) {
    const int bound = expert < routing.experts ? counts.of(expert, 0) : total;
    routing.bounds[expert] = bound;
    if (expert > 0 && expert <= sort.slots.experts) report(sort.ends, expert - 1, 0, bound);
  }
}

__device__ __forceinline__ void place(const gmm_route& sort, int slot, int expert, int row,
                                      float weight) {
  const gmm_routing& routing = sort.routing;
  const int token = slot / routing.top_k;
  routing.row_of_slot[slot] = row;
  if (row < 0) return;
  routing.token_of_row[row] = token;
  routing.weight_of_row[row] = weight;
  report(sort.row_of_slot, token, slot % routing.top_k, row);
  report(sort.expert_of_row, row, 0, expert);
}

// A grid of one CTA may do all phases. A slot's rank waits in the place of its row.
__global__ void __launch_bounds__(kSorters) route_kernel(GROUPMM_GRID_CONSTANT Params params) {
  const gmm_route& sort = params.sort;
  const gmm_routing& routing = sort.routing;
  const Counts counts{sort.counts, sort.parts};
  pdl_sync();
  for (int part = blockIdx.x; params.phases & kRank && part < sort.parts; part += gridDim.x) {
    counts.clear(routing.experts, part);
    const int end = params.first_slot(part + 1);
    for (int first = params.first_slot(part); first < end; first += kSorters) {
      const int slot = first + threadIdx.x;
      const int expert = slot < end ? sorted_expert(sort, expert_of(sort.slots, slot)) : -1;
      const int rank = rank_of(expert, routing.experts, counts, part);
      if (slot >= end) continue;
      routing.row_of_slot[slot] = rank;
      params.expert_of(slot) = expert;
    }
  }
  __syncthreads();
  if (params.phases & kScan) scan_counts(sort, counts);
  for (int part = blockIdx.x; params.phases & kPlace && part < sort.parts; part += gridDim.x) {
    const int end = params.first_slot(part + 1);
    for (int slot = params.first_slot(part) + threadIdx.x; slot < end; slot += kSorters) {
      const int expert = params.expert_of(slot), rank = routing.row_of_slot[slot];
      const float weight = weight_of(sort.slots, slot);
      place(sort, slot, expert, expert < 0 ? -1 : counts.of(expert, part) + rank, weight);
    }
  }
}

// As `rank_of`, for a part that belongs to one warp.
__device__ __forceinline__ int rank_in_warp(int expert, int experts, const Counts& counts,
                                            int part) {
  Lanes equal = lanes_with(expert >= 0);
  for (int bit = 1; bit < experts; bit *= 2) {
    const Lanes vote = lanes_with(expert & bit);
    equal &= expert & bit ? vote : ~vote;
  }
  const int before = count_of(equal & ((Lanes(1) << lane()) - 1));
  const int earlier =
      expert >= 0 && before == 0 ? atomicAdd(&counts.of(expert, part), count_of(equal)) : 0;
  // The lanes below the first equal one are the bits that subtracting 1 sets.
  return of_lane(count_of((equal - 1) & ~equal) % kWarpSize, earlier) + before;
}

// A thread's slots of a small sort, as the caller gave them.
template <int kKeptSlots>
struct KeptSlots {
  int64_t ids[kKeptSlots];
  float weights[kKeptSlots];

  // There is a slot. With no branch between them, a table's loads are in flight together.
  __device__ __forceinline__ void read(const gmm_slots& slots, int first_slot) {
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kKeptSlots; ++i) {
        const unsigned slot = min(first_slot + i * kWarpSize, slots_of(slots) - 1);
        visit(i, slot / slots.top_k, slot % slots.top_k);
      }
    };
    const auto read_ids = [&](auto type) {
      for_each([&](int i, int token, int place) {
        ids[i] = *element_at<decltype(type)>(slots.ids.matrix, token, place);
      });
    };
    slots.ids.dtype == GMM_I64 ? read_ids(int64_t()) : read_ids(int32_t());
    if (!slots.weights.matrix.data) return for_each([&](int i, int, int) { weights[i] = 1; });
    with_type(slots.weights.dtype, [&](auto* type) {
      using Weight = std::remove_pointer_t<decltype(type)>;
      for_each([&](int i, int token, int place) {
        weights[i] = upcast(*element_at<Weight>(slots.weights.matrix, token, place));
      });
    });
  }
};

// The same phases in one CTA, which never waits for its own stores. Each warp has a part.
template <int kKeptSlots>
__global__ void __launch_bounds__(kSorters)
    small_route_kernel(GROUPMM_GRID_CONSTANT gmm_route sort) {
  __shared__ Vector<int> kept[kKeptExperts * kWarps / kVectorCols];
  const Counts counts{reinterpret_cast<int*>(kept), kWarps};
  const int slots = slots_of(sort.routing), experts = sort.routing.experts;
  const int rounds = ceil_div(slots, kSorters), part = threadIdx.x / kWarpSize;
  const auto for_each_slot = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kKeptSlots; ++i) {
      if (i < rounds) visit(i, (part * rounds + i) * kWarpSize + lane());
    }
  };
  int expert[kKeptSlots], rank[kKeptSlots];
  KeptSlots<kKeptSlots> given;
  for (int i = threadIdx.x; i < experts * kWarps / kVectorCols; i += kSorters) kept[i] = {};
  pdl_sync();
  if (slots > 0) given.read(sort.slots, part * rounds * kWarpSize + lane());
  for_each_slot([&](int i, int slot) {
    expert[i] = slot < slots ? sorted_expert(sort, expert_of_id(sort.slots, given.ids[i])) : -1;
  });
  __syncthreads();
  for_each_slot([&](int i, int) { rank[i] = rank_in_warp(expert[i], experts, counts, part); });
  __syncthreads();
  scan_counts(sort, counts);
  for_each_slot([&](int i, int slot) {
    if (slot >= slots) return;
    place(sort, slot, expert[i], expert[i] < 0 ? -1 : counts.of(expert[i], part) + rank[i],
          given.weights[i]);
  });
}

}  // namespace

void route(const Job& job, const gmm_route& sort) {
  expect_slots(sort.slots);
  const int slots = slots_of(sort.routing);
  if (slots <= kMostKeptSlots * kSorters && sort.routing.experts <= kKeptExperts &&
      sort.parts == 1) {
    const auto kernel =
        slots <= kSorters ? small_route_kernel<1> : small_route_kernel<kMostKeptSlots>;
    return enqueue(job, kernel, {1, kSorters}, sort);
  }
  const auto run = [&](unsigned ctas, unsigned phases) {
    enqueue(job, route_kernel, {ctas, kSorters}, Params{sort, phases});
  };
  const unsigned ctas = std::min<unsigned>(sort.parts, job.launch.sms);
  if (ctas == 1) return run(1, kRank | kScan | kPlace);
  run(ctas, kRank);
  run(1, kScan);
  run(ctas, kPlace);
}

void preload_route() {
  preload(route_kernel);
  preload(small_route_kernel<1>);
  preload(small_route_kernel<kMostKeptSlots>);
}

}  // namespace groupmm::experts
