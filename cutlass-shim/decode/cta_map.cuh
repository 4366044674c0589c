// Maps a CTA to its M-tile with no prefix scan, if there are few groups and their end offsets are
// given.
//
// A lone warp takes about eight cycles for each instruction, so a scan would be much of a short
// kernel's time. Instead, group g's first CTA along the grid's y is g + start / BLOCK_M. Some CTAs
// get no tile, but each thread can test one group by itself.
#pragma once

#include "address.cuh"
#include "small_m/work.cuh"

namespace groupmm::decode {

struct CtaMap {
  static constexpr int kMostGroups = 512;

  const char* ends;  // null if the offsets must be scanned
  unsigned stride_bytes;
  bool are_64_bit;
  // A group's first CTA is `group * per_group + (start >> start_shift)`. If there are so few rows
  // that each can have a CTA, that is simply its start.
  unsigned per_group, start_shift;

  static CtaMap plan(const Job& job, const GroupSource& groups) {
    const gmm_offsets& offsets = groups.offsets;
    const int64_t stride_bytes = offsets.stride * (offsets.is_64_bit ? 8 : 4);
    if (!groups.ragged_rows || offsets.are_sizes || groups.starts || groups.groups < 1 ||
        groups.groups > kMostGroups || uint64_t(stride_bytes) > UINT32_MAX) {
      return {};
    }
    const bool are_rows = small_m::most_m_tiles(job) == unsigned(groups.shape.m);
    return {static_cast<const char*>(offsets.data), unsigned(stride_bytes), offsets.is_64_bit != 0,
            !are_rows, are_rows ? 0u : __builtin_ctz(job.kernel.tile.m)};
  }

  struct Match {
    small_m::MTile mine;  // if the CTA belongs to one of this thread's groups
    bool has_bad_ends;    // among the warp's groups
  };

  // A whole warp calls it. A thread tests `group`, and every `kStride`th after that. The last
  // group's thread tests the tail too, and later threads only read that group again.
  template <unsigned kRows, int kStride>
  __device__ __forceinline__ Match find(const GroupSource& groups, int group, unsigned cta) const {
    const auto word = [](const char* address) {
      return *reinterpret_cast<const unsigned*>(address);
    };
    const unsigned total = groups.shape.m;
    const int last = groups.groups - 1;
    small_m::MTile mine{-1};
    bool is_bad = false;
#pragma unroll 1
    do {
      const char* const own = strided_at(ends, stride_bytes, min(group, last));
      const unsigned claimed_start = min(group, last) > 0 ? word(own - stride_bytes) : 0;
      const unsigned claimed_end = word(own), high_bits = are_64_bit ? word(own + 4) : 0;
      is_bad |= high_bits != 0 | claimed_start > claimed_end | claimed_end > total;

      const bool is_tail =
          group == last & groups.writes_tail & cta >= first_of(last + 1, claimed_end);
      const unsigned start = is_tail ? claimed_end : claimed_start;
      const unsigned rows = (is_tail ? total : claimed_end) - start;
      const unsigned index = cta - first_of(group + is_tail, start);
      if (index < ceil_div(rows, kRows) & group <= last) {
        mine = {group + is_tail, int(start), int(rows), int(index)};
      }
    } while ((group += kStride) <= last);
    return {mine, __any_sync(kAllLanes, is_bad) != 0};
  }

  __device__ unsigned first_of(int group, unsigned start) const {
    return group * per_group + (start >> start_shift);
  }
};

// A CTA for each tile and each of its splits, unless there would be too many.
template <class Config>
Grid grid_for(const Job& job, unsigned m_tiles, unsigned tiles_n, bool scans) {
  // The cap, in waves. It is lower with a scan, which every CTA begins at the first group.
  constexpr unsigned kWaves = 1024, kWavesOfScans = 4, kMostDown = 65535;
  const unsigned most =
      job.resident_ctas(Config::kCtasPerSm * (scans ? kWavesOfScans : kWaves)) / Config::kSplits;
  const unsigned across = std::min(tiles_n, most);
  return {across * Config::kSplits, Config::kThreads, Config::kStagesBytes,
          std::min({m_tiles, most / across, kMostDown}), Config::kSplits};
}

}  // namespace groupmm::decode
