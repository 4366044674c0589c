// From a segment to its adapter. This is the only reader of the caller's ids, ranks and addresses.
#pragma once

#include "groups.cuh"
#include "job.h"
#include "operand.cuh"

namespace groupmm::small_m {

// Without ids, segment i has adapter i.
struct Ids {
  gmm_table table;
  int adapters;
  unsigned* saw_bad_value;  // an id, a rank or an address

  // Negative if it has none.
  __device__ int at(int segment) const {
    const int64_t id = table.data ? integer_at(table, segment) : segment;
    if (id >= adapters) *saw_bad_value = 1;
    return id < 0 || id >= adapters ? -1 : id;
  }
};

// One output and its operands. A launch may have several, such as those of Q, K and V.
struct FusedOutput {
  gmm_matrix a;
  Operand b;
  gmm_table addresses;
  Output output;
  int n, k;
  unsigned tiles_n;
};

// What a segment multiplies its rows by. It has no columns if the segment has no adapter.
template <class Input>
struct Adapter {
  Matrix<const Input> weights;
  int n, k;
  float scale;
};

struct Adapters {
  Ids ids;
  gmm_table ranks, scales;
  bool rank_limits_k;

  template <class Input>
  __device__ Adapter<Input> of(int segment, const FusedOutput& fused) const {
    const int id = ids.at(segment);
    if (id < 0) return {};
    // These four loads wait together.
    const int most = rank_limits_k ? fused.k : fused.n;
    const int64_t unclamped = ranks.data ? integer_at(ranks, id) : most;
    const int64_t address = fused.addresses.data ? integer_at(fused.addresses, id) : 0;
    const float scale =
        scales.data ? static_cast<const float*>(scales.data)[id * scales.stride] : 1;
    Matrix<const Input> weights = fused.b.of<const Input>(Tile{id});

    const int rank = unclamped < 0 ? 0 : unclamped > most ? most : unclamped;
    const int n = rank_limits_k ? fused.n : rank, k = rank_limits_k ? rank : fused.k;
    const bool is_read = fused.addresses.data && n > 0 && k > 0;
    const bool is_lost = is_read && (address == 0 || address % sizeof(Input) != 0);
    if (rank != unclamped || is_lost) *ids.saw_bad_value = 1;
    weights.data = reinterpret_cast<const Input*>(uintptr_t(weights.data) + address);
    return {weights, is_lost ? 0 : n, is_lost ? 0 : k, scale};
  }
};

// The rows of a tile, which are consecutive unless they have been grouped by their ids.
struct Rows {
  const int* order;
  int first, count;

  __device__ int at(int row) const { return order ? order[first + row] : first + row; }

  // Those from `row` on that lie `kStep` apart, or -1 past the tile's.
  template <int kStep, int kCount>
  __device__ __forceinline__ void at_every(int row, int (&found)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      found[i] = row + i * kStep < count ? first + row + i * kStep : -1;
    if (!order) return;
#pragma unroll
    for (int& place : found) {
      if (place >= 0) place = order[place];
    }
  }
};

// Queues a launch that sorts rows by adapter, into `grouping` of `gmm_segments`.
void group_rows(const Job& job, const Ids& ids);
void preload_grouping();

}  // namespace groupmm::small_m
