// The producer warp. It refills each stage as soon as the consumers have left it, with a bulk copy
// for each of the stage's places.
#pragma once

#include <cute/arch/copy_sm90_desc.hpp>

#include "share.cuh"

namespace groupmm::decode::a_stationary {

// The weights are read once, so they should be the first to leave L2.
__device__ __forceinline__ void copy_in_bulk(uint32_t to, const char* from, uint32_t bytes,
                                             uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(uint64_t(cute::TMA::CacheHintSm90::EVICT_FIRST))
      : "memory");
}

// Lane `2 * i + j` has place `j` of source `i`. A table has any alignment, so it copies the aligned
// vectors around the lines, which cannot cross into another page.
__device__ __forceinline__ void produce(const Arguments& arguments, const Share& share,
                                        uint32_t ring) {
  const Params& params = arguments.params;
  const Columns& columns = params.columns;
  const int which = lane() % 2, index = min(lane() / 2, kSources - 1), pairs = 8 * arguments.mmas;
  const Source& source = arguments.sources[index];
  const bool are_apart = columns.step == 1, has_place = lane() < kPlaces;
  const uint32_t line_bytes = source.line_bytes, place = source.places[which];
  const bool copies = has_place && line_bytes > 0 && (which == 0 || are_apart);
  const int log_cols = source.log_cols;

  RingPosition stage(arguments, ring);
  bool is_refill = false;
  share.for_each_m_tile([&](const MTile& tile, int first, int count) {
    const char* const lines = source.data + tile.group * source.group_bytes;
#pragma unroll 1
    for (int pair = first * pairs; count > 0; --count, pair += pairs) {
      const int col = columns.of(pair, which & are_apart), line = col >> log_cols;
      const int last_col = col + min(pairs, columns.pairs - pair) * columns.step - 1;
      const char* const from = strided_at(lines, line_bytes, line);
      const uint32_t lead = uintptr_t(from) % kVectorBytes;
      const uint32_t end = lead + ((last_col >> log_cols) + 1 - line) * line_bytes;
      const uint32_t bytes = copies ? round_up<uint32_t>(end, kVectorBytes) : 0;
      const uint32_t to = stage.address() + place;

      Header& header = stage.header();
      if (is_refill) header.summed.wait(stage.phase() ^ 1);
      if (has_place && index > kCodes) header.first_lines[index - 1][which] = to + lead;
      if (has_place) header.full.arrive_and_expect_tx(bytes);
      if (copies) copy_in_bulk(to, from - lead, bytes, cute::cast_smem_ptr_to_uint(&header.full));
      stage.advance();
      is_refill |= stage.phase();
    }
  });
}

}  // namespace groupmm::decode::a_stationary
