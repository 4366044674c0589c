// Where each group of ragged rows ends, in LDS. A CTA reads the offsets once, and then finds any
// tile with two votes.
#pragma once

#include "config.cuh"

namespace groupmm::decode {

// Up to `kBlockM` rows of one group, or of the tail.
struct MTile {
  int group, first_row, rows;
};

template <int kBlockM>
class MTileTable {
 public:
  // The whole CTA calls it. `source` is from `as_m_tiles`.
  __device__ __forceinline__ void fill(const GroupSource& source) {
    if (threadIdx.x < kWarpSize) {
      GroupChunk chunk;
      chunk.open(source);
#pragma unroll 1
      for (int first = 0; first < source.groups; first += kWarpSize) {
        chunk.advance(source, {kBlockM, 1, 1});
        ends_[chunk.index] = {chunk.group.start + chunk.group.m, int(chunk.tiles_end)};
      }
    }
    barrier();
  }

  // A whole wave calls each of these.
  __device__ __forceinline__ int count(const GroupSource& source) const {
    const End last = before(source, source.groups);
    return last.m_tiles + (source.writes_tail ? ceil_div(source.shape.m - last.rows, kBlockM) : 0);
  }

  __device__ __forceinline__ MTile at(const GroupSource& source, int index) const {
    constexpr int kStride = kMostGroups / kWarpSize;
    const auto passed = [&](int group) {
      return count_of(lanes_with(group < source.groups && ends_[group].m_tiles <= index));
    };
    const int own = Thread().index % kWarpSize, first = passed((own + 1) * kStride - 1) * kStride;
    const int group = first + passed(first + own);
    const End start = before(source, group);
    const int end = group < source.groups ? uniform(ends_[group].rows) : source.shape.m;
    const int row = start.rows + (index - start.m_tiles) * kBlockM;
    return {group, row, min(kBlockM, end - row)};
  }

 private:
  static constexpr int kMostGroups = GMM_STREAM_K_MOST_GROUPS;

  struct End {
    int rows, m_tiles;
  };

  __device__ __forceinline__ End before(const GroupSource& source, int group) const {
    if (group > 0) return uniform(ends_[group - 1]);
    return {source.offsets.has_start ? uniform(source.starts[0]) : 0, 0};
  }

  End ends_[kMostGroups];
};

}  // namespace groupmm::decode
