// A warp's cp.async copies of the scales and zero points of one MMA's columns.
#pragma once

#include "stage.cuh"

namespace groupmm::decode::stream_k {

// Each column has one. The addresses are those that the first block of all K
// would have in shared memory, so a block's index needs no other offset.
struct alignas(16) BlockOrigins {
  uint32_t scale, zero_point, zero_point_shift;
};

// The origins of the 8 first columns and of the 8 second ones come first, then all of their scales,
// and then any zero points.
constexpr int kOriginsBytes = kMmaCols * sizeof(BlockOrigins);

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

// `own` is the lane's index.
class Tables {
 public:
  // Columns from `end_pair` on get zeros.
  __device__ __forceinline__ void enter(const Params& params, const QuantizedB& format, int group,
                                        int first_pair, int end_pair, unsigned own) {
    const int pair = first_pair + own / 2 % 8;
    const int col = params.columns.of(min(pair, end_pair - 1), own / 16);
    is_there_ = pair < end_pair;
    scales_.enter(format.scales, group, params.scale_block_of(col), own % 2);
    if (format.zero_points.stage_bytes > 0) {
      zero_points_.enter(format.zero_points, group, col / 8, own % 2);
      nibble_ = col % 8;
    }
  }

  __device__ __forceinline__ void copy(const QuantizedB& format, int block, uint32_t to,
                                       unsigned own) const {
    const BlockTable &scales = format.scales, &zero_points = format.zero_points;
    const uint32_t col = own / 2, rows = to + kOriginsBytes;
    // Without zero points, another word is read in their place, and is not used.
    BlockOrigins origins{
        scales_.copy(scales, block, rows + col * scales.stage_bytes, own % 2, is_there_), to};
    if (zero_points.stage_bytes > 0) {
      const uint32_t row = rows + kMmaCols * scales.stage_bytes + col * zero_points.stage_bytes;
      origins.zero_point = zero_points_.copy(zero_points, block, row, own % 2, is_there_);
      origins.zero_point_shift = nibble_ * 4;
    }
    if (own % 2 == 0) in_shared<BlockOrigins>(to + col * sizeof(BlockOrigins)) = origins;
  }

 private:
  TableRow scales_, zero_points_;
  uint32_t nibble_ = 0;
  bool is_there_ = false;
};

}  // namespace groupmm::decode::stream_k
