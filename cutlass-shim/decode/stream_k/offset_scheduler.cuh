// Finds the M-tiles of ragged rows. A CTA needs their count before it knows its share, so all of
// its threads scan the offsets at once, into a table in shared memory.
#pragma once

#include "groups.cuh"
#include "params.cuh"

namespace groupmm::decode::stream_k {

class OffsetScheduler {
 public:
  static constexpr bool kReadsIds = false;
  static constexpr int kMostGroups = GMM_STREAM_K_MOST_GROUPS;

  struct Arguments {
    GroupSource groups;
    const int32_t* row_index;
  };

  // What lies before a group: the rows, the M-tiles, and the MMAs that those rows take.
  struct Before {
    int rows, m_tiles, mmas;
  };

  __host__ __device__ static int storage_bytes(const Arguments& arguments) {
    return round_up<int>(sizeof(WarpTotals) + (arguments.groups.groups + 1) * sizeof(Before),
                         kVectorBytes);
  }

  // The whole CTA calls it. Bad offsets are clamped as in groups.cuh.
  __device__ OffsetScheduler(const Arguments& arguments, const Params& params, char* shared)
      : arguments_(arguments),
        tile_rows_(params.tile_rows),
        warp_totals_(*reinterpret_cast<WarpTotals*>(shared)),
        before_(reinterpret_cast<Before*>(shared + sizeof(WarpTotals))) {
    const GroupSource& source = arguments.groups;
    const auto plus = [](auto a, auto b) { return a + b; };
    const auto later = [](int a, int b) { return max(a, b); };
    if (threadIdx.x == 0) before_[0] = {source.offsets.has_start ? source.starts[0] : 0, 0, 0};
    int64_t claimed_before = 0, counts_before = 0;
    int rows_before = 0;
#pragma unroll 1
    for (int group = threadIdx.x; group - int(threadIdx.x) < source.groups; group += blockDim.x) {
      const bool given = group < source.groups;
      const int warps =
          ceil_div<int>(min(source.groups - group + threadIdx.x, blockDim.x), kWarpSize);
      int64_t claimed = given ? bounded_offset(integer_at(source.offsets, group)) : 0;
      if (source.offsets.are_sizes) claimed = scan(claimed, claimed_before, warps, plus);
      const int end = scan<int>(clamp(claimed, 0, source.shape.m), rows_before, warps, later);
      if (given && end != claimed) *source.saw_bad_offsets = 1;
      if (given) before_[group + 1].rows = end;
      __syncthreads();
      const unsigned rows = given ? end - before_[group].rows : 0;
      // One scan adds up both counts.
      const int64_t mmas = ceil_div<unsigned>(rows, kMmaRows);
      const int64_t own = mmas << 32 | ceil_div(int(rows), params.tile_rows);
      const int64_t counts = scan(own, counts_before, warps, plus);
      if (given) {
        before_[group + 1].m_tiles = counts;
        before_[group + 1].mmas = counts >> 32;
      }
    }
    __syncthreads();
  }

  __device__ int m_tiles() const { return before_[arguments_.groups.groups].m_tiles; }
  __device__ int rows() const { return before_[arguments_.groups.groups].rows; }

  __device__ const Before& before(int group) const { return before_[group]; }

  // The first group for whose end `holds` is true, or else a negative number. A whole warp calls
  // it. Two votes find the group: one among the chunks of 32, and one in that.
  template <class Holds>
  __device__ int first_group_with(Holds holds) const {
    const int own = thread_index() % kWarpSize;
    static_assert(kMostGroups <= kWarpSize * kWarpSize);
    const auto at_end = [&](unsigned group) {
      return holds(before_[min(group + 1, arguments_.groups.groups)]);
    };
    const int first = first_lane_with(at_end((own + 1) * kWarpSize - 1)) * kWarpSize;
    return first + first_lane_with(at_end(first + own));
  }

  __device__ MTile m_tile(int index) const {
    const int group = first_group_with([&](const Before& end) { return end.m_tiles > index; });
    const int row = before_[group].rows + (index - before_[group].m_tiles) * tile_rows_;
    return {group, row, min(tile_rows_, before_[group + 1].rows - row)};
  }

  __device__ int row_of_a(int row) const {
    return arguments_.row_index ? arguments_.row_index[row] : row;
  }
  __device__ int row_of_d(int row) const { return row; }
  __device__ bool sums() const { return false; }

 private:
  using WarpTotals = int64_t[kWarpSize];

  // Combines `carried` with the terms up to this thread's, and then with all of them. Only so many
  // `warps` have any.
  template <class T, class Combine>
  __device__ T scan(T term, T& carried, int warps, Combine combine) const {
    const int warp = threadIdx.x / kWarpSize;
    T own = scan_warp(term, combine);
    if (lane() == kWarpSize - 1) warp_totals_[warp] = own;
    __syncthreads();
#pragma unroll 4
    for (int other = 0; other < warps; ++other) {
      if (other == warp) own = combine(own, carried);
      carried = combine(carried, T(warp_totals_[other]));
    }
    __syncthreads();
    return own;
  }

  const Arguments& arguments_;
  const int tile_rows_;
  WarpTotals& warp_totals_;
  Before* const before_;
};

}  // namespace groupmm::decode::stream_k
