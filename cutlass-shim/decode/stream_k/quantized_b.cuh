// A quantised B beside a 16-bit A. Its codes, scales and zero points are read as checkpoints store
// them, contiguous along K.
#pragma once

#include <cutlass/fast_math.h>

#include "scales.cuh"

namespace groupmm::decode::stream_k {

// A k-block has this much of each row, since memory is slower on shorter reads.
constexpr int kRowBytes = 256, kRowVectors = kRowBytes / kVectorBytes;

// A warp dequantises this much of K at a time, and each lane of a quad a contiguous quarter of it.
// Scale blocks are multiples of that quarter, but for NVFP4's, which are half of it.
constexpr int kStepK = 128, kLaneK = kStepK / 4;

// int4 is scaled in f32 unless its scales have the type of A.
enum class Codes { kMxfp4, kNvfp4, kInt4, kInt4InF32, kFp8 };

// Scales, or the words that hold the zero points: a row of them for each block of columns.
struct BlockTable {
  const char* data;
  int64_t group_bytes, ld_bytes;
  int item_bytes;
  int row_bytes;    // negative without K, so that not even the bytes before a row are read
  int stage_bytes;  // of the aligned vectors around a k-block's items, or 0 if there is no table
};

struct QuantizedB {
  Codes codes;
  int row_bytes;  // of a column's codes
  int stage_k;    // the k-block
  cutlass::FastDivmod block_k;
  BlockTable scales, zero_points;
  gmm_stack global_scales;
  int table_bytes;  // what the tables add to a stage

  // A block is longer than 1, which spares FastDivmod's test for that.
  __device__ unsigned block_of(unsigned k) const {
    return __umulhi(k, block_k.multiplier) >> block_k.shift_right;
  }
};

template <Codes kCodes>
using CodesTag = std::integral_constant<Codes, kCodes>;

// Calls `use` with a tag for the codes. Each kind has a mainloop of its own, in the one kernel.
template <class Use>
__device__ __forceinline__ void with_codes(const QuantizedB& format, Use use) {
  if (format.codes == Codes::kMxfp4) return use(CodesTag<Codes::kMxfp4>());
  if (format.codes == Codes::kNvfp4) return use(CodesTag<Codes::kNvfp4>());
  if (format.codes == Codes::kInt4) return use(CodesTag<Codes::kInt4>());
  if (format.codes == Codes::kInt4InF32) return use(CodesTag<Codes::kInt4InF32>());
  use(CodesTag<Codes::kFp8>());
}

// The same format, with constants for all that its codes decide.
template <Codes kCodes>
__device__ __forceinline__ QuantizedB specialized(QuantizedB format, CodesTag<kCodes>) {
  constexpr bool kIsE2m1 = kCodes == Codes::kMxfp4 || kCodes == Codes::kNvfp4;
  format.stage_k = kCodes == Codes::kFp8 ? kRowBytes : 2 * kRowBytes;
  if (kIsE2m1 || kCodes == Codes::kFp8) format.zero_points = {};
  if (kCodes == Codes::kInt4) format.scales.item_bytes = 2;
  if (kIsE2m1) {
    constexpr int kLogBlock = kCodes == Codes::kMxfp4 ? 5 : 4;
    format.block_k.multiplier = 1u << 31;
    format.block_k.shift_right = kLogBlock - 1;
    format.scales.item_bytes = 1;
    format.scales.stage_bytes = (format.stage_k >> kLogBlock) + kVectorBytes;
  }
  return format;
}

__device__ inline const QuantizedB& specialized(const QuantizedB& format) { return format; }

}  // namespace groupmm::decode::stream_k
