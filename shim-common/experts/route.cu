// A stable counting sort of slots by expert. A weight gradient sums rows in their order, so that
// must not be left to chance.
//
// The slots are divided into parts. A CTA ranks each slot among its part's slots of the same
// expert, one CTA turns the parts' counts into first rows, and a slot's row is that plus its rank.
#include "auxiliary.cuh"
#include "groups.cuh"

namespace groupmm::experts {
namespace {

constexpr int kSorters = 512;

enum Phase : unsigned { kRank = 1, kScan = 2, kPlace = 4 };

struct Params {
  gmm_route sort;
  unsigned phases;

  __device__ int& count(int expert, int part) const {
    return sort.counts[expert * sort.parts + part];
  }
  // The caller's ids are read once, so rows and counts agree even if it changes them meanwhile.
  __device__ int& expert_of(int slot) const {
    return sort.counts[int64_t(sort.routing.experts) * sort.parts + slot];
  }
  __device__ int first_slot(int part) const {
    return min(slots_of(sort.routing), part * ceil_div(slots_of(sort.routing), sort.parts));
  }
};

// Writes to one of the caller's tables, if it has that one.
__device__ inline void report(const gmm_matrix& table, int row, int col, int value) {
  if (table.data) *element_at<int>(table, row, col) = value;
}

__device__ inline int equals_before(const int4* ids, int id) {
  const int own = threadIdx.x / 4, rest = threadIdx.x % 4;
  const int4 last = ids[own];
  int count = (rest > 0 && last.x == id) + (rest > 1 && last.y == id) + (rest > 2 && last.z == id);
#pragma unroll 4
  for (int i = 0; i < own; ++i) {
    const int4 four = ids[i];
    count += (four.x == id) + (four.y == id) + (four.z == id) + (four.w == id);
  }
  return count;
}

// Leaves each slot's rank in the place of its row.
__device__ inline void rank_part(const Params& params, int part) {
  __shared__ int4 ids[kSorters / 4];
  const gmm_routing& routing = params.sort.routing;
  const gmm_slots& slots = params.sort.slots;
  for (int expert = threadIdx.x; expert < routing.experts; expert += kSorters) {
    params.count(expert, part) = 0;
  }
  const int end = params.first_slot(part + 1);
  for (int first = params.first_slot(part); first < end; first += kSorters) {
    const int slot = first + threadIdx.x;
    int id = slot < end ? expert_of(slots, slot) : -1;
    if (slot < end && id < 0 && routing.experts > slots.experts) id = slots.experts;
    reinterpret_cast<int*>(ids)[threadIdx.x] = id;
    __syncthreads();
    const int rank = id < 0 ? -1 : params.count(id, part) + equals_before(ids, id);
    __syncthreads();
    if (id >= 0) atomicAdd(&params.count(id, part), 1);
    if (slot >= end) continue;
    routing.row_of_slot[slot] = rank;
    params.expert_of(slot) = id;
  }
}

// Each count becomes the sum of those before it.
__device__ inline void scan_counts(const Params& params) {
  constexpr int kWarps = kSorters / kWarpSize;
  __shared__ int warp_sums[kWarps];
  const gmm_routing& routing = params.sort.routing;
  const gmm_matrix counts{params.sort.counts, 0, 1};
  const int length = routing.experts * params.sort.parts, warp = threadIdx.x / kWarpSize;
  int total = 0;
  for (int first = 0; first < length; first += kSorters * kVectorCols) {
    const int at = first + threadIdx.x * kVectorCols;
    Vector<int> vector = load<int>(counts, 0, at, length - at);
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
    store(counts, 0, at, length - at, vector);
    __syncthreads();
  }
  for (int expert = threadIdx.x; expert <= routing.experts; expert += kSorters) {
    const int bound = expert < routing.experts ? params.count(expert, 0) : total;
    routing.bounds[expert] = bound;
    if (expert > 0 && expert <= params.sort.slots.experts) {
      report(params.sort.ends, expert - 1, 0, bound);
    }
  }
}

__device__ inline void place_part(const Params& params, int part) {
  const gmm_routing& routing = params.sort.routing;
  const int end = params.first_slot(part + 1);
  for (int slot = params.first_slot(part) + threadIdx.x; slot < end; slot += kSorters) {
    const int id = params.expert_of(slot), token = slot / routing.top_k;
    const int rank = routing.row_of_slot[slot];
    const float weight = weight_of(params.sort.slots, slot);
    if (id < 0) continue;
    const int row = routing.row_of_slot[slot] = params.count(id, part) + rank;
    routing.token_of_row[row] = token;
    routing.weight_of_row[row] = weight;
    report(params.sort.row_of_slot, token, slot % routing.top_k, row);
    report(params.sort.expert_of_row, row, 0, id);
  }
}

// A grid of one CTA may do all phases.
__global__ void __launch_bounds__(kSorters) route_kernel(GROUPMM_GRID_CONSTANT Params params) {
  const int parts = params.sort.parts;
  pdl_sync();
  for (int part = blockIdx.x; params.phases & kRank && part < parts; part += gridDim.x) {
    rank_part(params, part);
  }
  __syncthreads();
  if (params.phases & kScan) scan_counts(params);
  for (int part = blockIdx.x; params.phases & kPlace && part < parts; part += gridDim.x) {
    place_part(params, part);
  }
}

}  // namespace

void route(const Job& job, const gmm_route& sort) {
  expect_slots(sort.slots);
  const auto run = [&](unsigned ctas, unsigned phases) {
    enqueue(job, route_kernel, {ctas, kSorters}, Params{sort, phases});
  };
  const unsigned ctas = std::min<unsigned>(sort.parts, job.launch.sms);
  if (ctas == 1) return run(1, kRank | kScan | kPlace);
  run(ctas, kRank);
  run(1, kScan);
  run(ctas, kPlace);
}

void preload_route() { preload(route_kernel); }

}  // namespace groupmm::experts
