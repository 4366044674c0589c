// A warp's cp.async copies of a quantised B, which run ahead as those of producer.cuh do.
//
// At 4 bits a warp has little more time than dequantising takes. So all that can be is worked out
// once for a tile.
#pragma once

#include "stage.cuh"
#include "tiles.cuh"

namespace groupmm::decode::stream_k {

// Each of a stage's columns has one, after the codes. The addresses are those that the first block
// of all K would have in shared memory, so a block's index needs no other offset.
struct alignas(16) BlockOrigins {
  uint32_t scale, zero_point, zero_point_shift;
};

constexpr int kOrigins = kMmaCols * kRowBytes, kTables = kOrigins + kMmaCols * sizeof(BlockOrigins);

// Two quads read neighbouring columns at once: four vectors in a row of 4-bit codes, or every other
// one of 8-bit codes.
__device__ inline uint32_t place_of_codes(unsigned col, unsigned vector) {
  return col * kRowBytes + (vector ^ col % 2 * 5) * kVectorBytes;
}

// Of A they read every fourth vector.
__device__ inline uint32_t place_in_row_of_a(unsigned row, unsigned vector) {
  return (vector ^ vector / 8 % 2 ^ row % 2 * 2) * kVectorBytes;
}

// A column's scales, or its zero points. They have any alignment, so a stage gets the aligned
// vectors around a k-block's. A vector cannot cross into another page. Two lanes share the copies.
class TableRow {
 public:
  __device__ __forceinline__ void enter(const BlockTable& table, int group, int row,
                                        unsigned half) {
    const char* const first = table.data + group * table.group_bytes + row * table.ld_bytes;
    lead_ = uintptr_t(first) % kVectorBytes;
    own_ = first - lead_ + half * kVectorBytes;
  }

  // Copies from `block` on, with zeros past the last, and returns the row's origin.
  __device__ __forceinline__ uint32_t copy(const BlockTable& table, int block, uint32_t to,
                                           unsigned half, bool is_there) const {
    const uint32_t skipped = (lead_ + block * table.item_bytes) & ~(kVectorBytes - 1u);
    const int own = half * kVectorBytes,
              left = is_there ? lead_ + table.row_bytes - skipped - own : 0;
    const auto copy_vector = [&](int byte) {
      asm volatile(
          "{ .reg .pred is_there; setp.lt.s32 is_there, %3, %4;\n"
          "  @is_there cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(to + own + byte),
          "l"(own_ + (skipped + byte)), "r"(max(0, min(kVectorBytes, left - byte))),
          "r"(own + byte), "r"(table.stage_bytes)
          : "memory");
    };
    copy_vector(0);
#pragma unroll 1
    for (int byte = 2 * kVectorBytes; byte < table.stage_bytes; byte += 2 * kVectorBytes) {
      copy_vector(byte);
    }
    return to + lead_ - skipped;
  }

 private:
  const char* own_ = nullptr;
  uint32_t lead_ = 0;
};

struct alignas(16) WarpTile {
  MTile m_tile;
  int first_pair;
};

// A warp's copies may have begun the two tiles after the one that it multiplies.
constexpr int kTilesAhead = 4;

template <class Config>
class QuantizedProducer {
  using Scheduler = typename Config::Scheduler;
  static_assert(Config::kBlockN == kMmaCols);

 public:
  // Where A is shared, it leaves each tile in the ring `found`, which spares the MMAs a search.
  __device__ __forceinline__ QuantizedProducer(const Params& params, const Scheduler& scheduler,
                                               const Tiles& tiles, const Cursor& start,
                                               int k_blocks, WarpTile* found = nullptr)
      : params_(params),
        scheduler_(scheduler),
        tiles_(tiles),
        found_(found),
        tile_(start.tile),
        k_block_(start.k_block),
        left_(k_blocks) {}

  // Commits one group of copies, which is empty once the warp's share has ended. It is faster with
  // a tag for the codes.
  template <class... Tag>
  __device__ __forceinline__ void load(char* stage, Tag... codes) {
    const QuantizedB& format = specialized(params_.quantized, codes...);
    if (in_tile_ == 0 && left_ > 0) enter_tile(format);
    if (in_tile_ > 0) {
      const uint32_t to = __cvta_generic_to_shared(stage) & INT32_MAX;
      load_codes(to, own_);
      load_tables(format, to, own_);
      if constexpr (Config::kStagesA) load_a(format.stage_k, to, own_);
      --in_tile_;
      ++k_block_;
    }
    cutlass::arch::cp_async_fence();
  }

  // What follows from the lane's index is then worked out anew, and needs no registers till now.
  __device__ __forceinline__ void forget_lane() { own_ = thread_index() % kWarpSize; }

 private:
  __device__ __forceinline__ void enter_tile(const QuantizedB& format) {
    Cursor at{tile_++};
    at.find<Config>(params_, scheduler_, tiles_);
    if (k_block_ == params_.k_blocks) k_block_ = 0;
    in_tile_ = min(left_, params_.k_blocks - k_block_);
    left_ -= in_tile_;

    // A stage has 8 first columns, and then 8 second ones. Each half of the warp copies one.
    const unsigned own = thread_index() % kWarpSize;
    const int group = at.m_tile.group, pair = at.first_pair + own / kRowVectors;
    const char* const b = static_cast<const char*>(params_.b.first.data);
    codes_ = strided_at(b + group * params_.b.group_stride, params_.b.first.col_stride,
                        params_.columns.of(pair, 0)) +
             (k_block_ * kRowBytes + own % kRowVectors * kVectorBytes);
    pairs_left_ = at.end_pair - pair;

    const int col = params_.columns.of(min(at.first_pair + own / 2 % 8, at.end_pair - 1), own / 16);
    scales_.enter(format.scales, group, params_.scale_block_of(col), own % 2);
    if (format.zero_points.stage_bytes > 0) {
      zero_points_.enter(format.zero_points, group, col / 8, own % 2);
      nibble_ = col % 8;
    }
    if constexpr (Config::kStagesA) {
      rows_ = at.m_tile.rows;
      own_row_ = scheduler_.row_of_a(at.m_tile.first_row + min(own, rows_ - 1));
    } else if (own == 0) {
      found_[unsigned(at.tile) % kTilesAhead] = {at.m_tile, at.first_pair};
    }
  }

  // What lies past K or past the last pair is zero-filled.
  __device__ __forceinline__ void load_codes(uint32_t stage, unsigned own) {
    const uint32_t to = stage + place_of_codes(own / kRowVectors, own % kRowVectors);
    const int byte = k_block_ * kRowBytes + own % kRowVectors * kVectorBytes;
    const int pairs = byte < params_.quantized.row_bytes ? pairs_left_ : 0;
    const uint32_t ld_bytes = params_.b.first.col_stride;
    const char* from[] = {codes_, strided_at(codes_, ld_bytes, params_.columns.second)};
#pragma unroll
    for (int pair = 0; pair < 8; pair += 2) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        asm volatile(
            "{ .reg .pred is_past; setp.ge.s32 is_past, %2, %3;\n"
            "  cp.async.cg.shared.global [%0], [%1], 16, is_past; }" ::"r"(to + (8 * which + pair) *
                                                                                    kRowBytes),
            "l"(from[which]), "r"(pair), "r"(pairs)
            : "memory");
        from[which] = strided_at(from[which], ld_bytes, 2 * params_.columns.step);
      }
    }
    codes_ += kRowBytes;
  }

  __device__ __forceinline__ void load_tables(const QuantizedB& format, uint32_t stage,
                                              unsigned own) const {
    const int block = format.block_of(k_block_ * format.stage_k), col = own / 2;
    const BlockTable &scales = format.scales, &zero_points = format.zero_points;
    const bool is_there = int(col % 8 - own / kRowVectors) < pairs_left_;
    const uint32_t tables = stage + kTables;
    // Without zero points, a word of the codes is read in their place, and is not used.
    BlockOrigins origins{
        scales_.copy(scales, block, tables + col * scales.stage_bytes, own % 2, is_there), stage};
    if (zero_points.stage_bytes > 0) {
      const uint32_t to = tables + kMmaCols * scales.stage_bytes + col * zero_points.stage_bytes;
      origins.zero_point = zero_points_.copy(zero_points, block, to, own % 2, is_there);
      origins.zero_point_shift = nibble_ * 4;
    }
    if (own % 2 == 0)
      in_shared<BlockOrigins>(stage + kOrigins + col * sizeof(BlockOrigins)) = origins;
  }

  // A k-block of one row is one or two vectors for each lane.
  __device__ __forceinline__ void load_a(int stage_k, uint32_t stage, unsigned own) const {
    constexpr int kVectorK = kVectorBytes / sizeof(uint16_t), kWarpK = kWarpSize * kVectorK;
    const int k = k_block_ * stage_k + own * kVectorK;
    const char* const origin = params_.a + 2u * k;
    uint32_t to = stage + Stage<Config>::a_offset(params_) + place_in_row_of_a(0, own);
#pragma unroll 1
    for (int row = 0; row < rows_; ++row, to = (to ^ place_in_row_of_a(1, 0)) + 2 * stage_k) {
      const char* const from = strided_at(origin, params_.a_ld_bytes, of_lane(row, own_row_));
      copy_row_of_a(to, from, 0, k, params_.k);
      copy_row_of_a(to + 2 * kWarpK, from + 2 * kWarpK, stage_k - 2 * kWarpK, k + kWarpK,
                    params_.k);
    }
  }

  const Params& params_;
  const Scheduler& scheduler_;
  const Tiles& tiles_;
  WarpTile* const found_;
  unsigned own_ = lane();
  int tile_, k_block_, left_, in_tile_ = 0;
  const char* codes_ = nullptr;
  TableRow scales_, zero_points_;
  uint32_t nibble_ = 0;
  int pairs_left_ = 0, rows_ = 0, own_row_ = 0;
};

}  // namespace groupmm::decode::stream_k
