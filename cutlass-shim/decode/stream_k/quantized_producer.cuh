// A warp's cp.async copies of a quantised B, which run ahead as those of producer.cuh do.
//
// At 4 bits a warp has little more time than dequantising takes. So all that can be is worked out
// once for a tile.
#pragma once

#include "quantized_tables.cuh"
#include "tiles.cuh"

namespace groupmm::decode::stream_k {

// A stage has its tables after the codes.
constexpr int kTables = kMmaCols * kRowBytes;

// Two quads read neighbouring columns at once: four vectors in a row of 4-bit codes, or every other
// one of 8-bit codes.
__device__ inline uint32_t place_of_codes(unsigned col, unsigned vector) {
  return col * kRowBytes + (vector ^ col % 2 * 5) * kVectorBytes;
}

// Of A they read every fourth vector.
__device__ inline uint32_t place_in_row_of_a(unsigned row, unsigned vector) {
  return (vector ^ vector / 8 % 2 ^ row % 2 * 2) * kVectorBytes;
}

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
      tables_.copy(format, format.block_of(k_block_ * format.stage_k), to + kTables, own_);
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

    tables_.enter(params_, format, group, at.first_pair, at.end_pair, own);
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
  Tables tables_;
  int pairs_left_ = 0, rows_ = 0, own_row_ = 0;
};

}  // namespace groupmm::decode::stream_k
