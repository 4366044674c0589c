// build: target=sm90a
#include "tensor_map.cuh"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "../small_tensors.h"

namespace groupmm::sm90 {
namespace {

// Times kClipExtent this is 2^64, and it is under TMA's limit of 2^40 for a stride.
constexpr uint64_t kWrapBytes = uint64_t(1) << 34;

struct TmaElement {
  CUtensorMapDataType type;
  int bytes;
};

TmaElement tma_element(gmm_dtype dtype) {
  if (dtype == GMM_BF16) return {CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2};
  if (dtype == GMM_F16) return {CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2};
  if (dtype == GMM_F32) return {CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 4};
  if (dtype == GMM_E4M3) return {CU_TENSOR_MAP_DATA_TYPE_UINT8, 1};
  throw std::invalid_argument("no tensor map has elements of dtype " + std::to_string(dtype));
}

struct PitchLinear {
  void* data;
  uint64_t contiguous, strided, stride_bytes;
  bool is_k_major;
};

CUtensorMap encode(gmm_dtype dtype, int box_outer, PitchLinear matrix, Addressing addressing,
                   uint64_t groups, uint64_t group_bytes) {
  // An empty matrix has no encoding, and no tile uses it.
  if (matrix.contiguous == 0 || matrix.strided == 0) return {};

  Boxes boxes{matrix.data,
              {matrix.contiguous, matrix.strided, 1, 1},
              {matrix.stride_bytes, matrix.stride_bytes, matrix.stride_bytes},
              kSwizzleBytes / bytes_of(dtype),
              box_outer};
  // Only in a K-major operand are the following bytes the next k-block. Otherwise another box asks
  // for them anyway.
  boxes.promotes_256_bytes = matrix.is_k_major;
  uint64_t span_bytes =
      (matrix.strided - 1) * matrix.stride_bytes + matrix.contiguous * bytes_of(dtype);
  if (addressing == Addressing::kStacked) {
    boxes.lengths[3] = groups;
    boxes.strides_bytes[2] = group_bytes;
    span_bytes += (groups - 1) * group_bytes;
  } else if (addressing == Addressing::kRaggedOuter) {
    boxes.lengths[1] = kClipExtent;
    boxes.lengths[2] = kClipExtent + 1;
    boxes.lengths[3] = matrix.strided + 1;
    boxes.strides_bytes[1] = kWrapBytes - matrix.stride_bytes;
  }
  return encode_boxes(dtype, boxes, span_bytes);
}

}  // namespace

int bytes_of(gmm_dtype dtype) { return tma_element(dtype).bytes; }

CUtensorMap encode_boxes(gmm_dtype dtype, const Boxes& boxes, uint64_t span_bytes) {
  const cuuint32_t box[] = {cuuint32_t(boxes.box_inner), cuuint32_t(boxes.box_outer), 1, 1};
  const cuuint32_t element_strides[] = {1, 1, 1, 1};
  const auto [type, element_bytes] = tma_element(dtype);
  const int swizzle_bytes = boxes.box_inner * element_bytes;
  const auto swizzle = swizzle_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                       : swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                             : CU_TENSOR_MAP_SWIZZLE_128B;
  CUtensorMap map{};
  check(driver().encode_tensor_map(&map, type, 4, boxes.data, boxes.lengths, boxes.strides_bytes,
                                   box, element_strides, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                   boxes.promotes_256_bytes ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                            : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encoding a tensor map");
  patch_small_tensor(map, span_bytes);
  return map;
}

bool can_map_output(const gmm_gemm& gemm) {
  // A TMA store is clipped only in units of 16 bytes, so it would write past any other width.
  const auto is_whole = [&](const gmm_shape& shape) {
    return shape.n % (kMapAlignment / bytes_of(gemm.d.format.element)) == 0;
  };
  return gemm.d.layout == GMM_ROW_MAJOR && gemm.d.alignment_bytes >= kMapAlignment &&
         (gemm.shapes ? std::all_of(gemm.shapes, gemm.shapes + gemm.groups, is_whole)
                      : is_whole(gemm.shape));
}

MappedOperand map_operand(const gmm_gemm& gemm, Role role, int box_outer, Setup& setup) {
  const auto pick = [&](const auto& a, const auto& b, const auto& d) {
    return role == Role::kA ? a : role == Role::kB ? b : d;
  };
  const gmm_operand operand = pick(gemm.a, gemm.b, gemm.d);
  const gmm_dtype dtype = operand.format.element;
  const uint64_t element_bytes = bytes_of(dtype);
  const bool row_major = operand.layout == GMM_ROW_MAJOR;
  const auto matrix_of = [&](const gmm_matrix& matrix, const gmm_shape& shape) {
    const uint64_t rows = pick(shape.m, shape.k, shape.m), cols = pick(shape.k, shape.n, shape.n);
    return row_major ? PitchLinear{matrix.data, cols, rows, matrix.row_stride * element_bytes,
                                   role == Role::kA}
                     : PitchLinear{matrix.data, rows, cols, matrix.col_stride * element_bytes,
                                   role == Role::kB};
  };

  MappedOperand mapped{};
  if (operand.list) {
    std::vector<CUtensorMap> maps(gemm.groups);
    for (size_t group = 0; group < maps.size(); ++group) {
      const gmm_shape& shape = gemm.shapes ? gemm.shapes[group] : gemm.shape;
      maps[group] = encode(dtype, box_outer, matrix_of(operand.list[group], shape),
                           Addressing::kSingle, 1, 0);
    }
    mapped.list = setup.upload(maps.data(), maps.size());
    return mapped;
  }

  const Raggedness all = raggedness(gemm.form);
  const Ragged ragged = pick(all.a, all.b, all.d);
  if (ragged != Ragged::kNone) {
    const bool outer = (ragged == Ragged::kRows) == row_major;
    mapped.addressing = outer ? Addressing::kRaggedOuter : Addressing::kRaggedInner;
  } else if (gemm.groups == 0) {
    return mapped;
  } else if (operand.group_stride != 0) {
    mapped.addressing = Addressing::kStacked;
  }
  mapped.map = encode(dtype, box_outer, matrix_of(operand.first, gemm.shape), mapped.addressing,
                      gemm.groups, operand.group_stride * element_bytes);
  return mapped;
}

}  // namespace groupmm::sm90
