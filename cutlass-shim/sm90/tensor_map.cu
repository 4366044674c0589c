#include "tensor_map.cuh"

#include <algorithm>

#include "../small_tensors.h"

namespace groupmm::sm90 {
namespace {

// Times kClip this is 2^64, and it is under the copy engine's limit of 2^40 for a stride.
constexpr uint64_t kWrapBytes = uint64_t(1) << 34;

struct Lines {
  void* data;
  uint64_t width, count, stride_bytes;
  bool are_along_depth;
};

CUtensorMap encode(gmm_dtype dtype, int box_lines, Lines lines, Addressing addressing,
                   uint64_t groups, uint64_t group_bytes) {
  if (lines.width == 0 || lines.count == 0) return {};  // no tile uses it, and it has no encoding

  Boxes boxes{lines.data,
              {lines.width, lines.count, 1, 1},
              {lines.stride_bytes, lines.stride_bytes, lines.stride_bytes},
              kLineBytes / bytes_of(dtype),
              box_lines};
  // What follows is the next step only along the depth. Otherwise another box asks for it anyway.
  boxes.reads_ahead = lines.are_along_depth;
  uint64_t span_bytes = (lines.count - 1) * lines.stride_bytes + lines.width * bytes_of(dtype);
  if (addressing == Addressing::kStacked) {
    boxes.lengths[3] = groups;
    boxes.strides_bytes[2] = group_bytes;
    span_bytes += (groups - 1) * group_bytes;
  } else if (addressing == Addressing::kPackedOuter) {
    boxes.lengths[1] = kClip;
    boxes.lengths[2] = kClip + 1;
    boxes.lengths[3] = lines.count + 1;
    boxes.strides_bytes[1] = kWrapBytes - lines.stride_bytes;
  }
  return encode_boxes(dtype, boxes, span_bytes);
}

}  // namespace

CUtensorMap encode_boxes(gmm_dtype dtype, const Boxes& boxes, uint64_t span_bytes) {
  const cuuint32_t box[] = {cuuint32_t(boxes.line_length), cuuint32_t(boxes.lines), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const auto type = dtype == GMM_F32    ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32
                    : dtype == GMM_E4M3 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : dtype == GMM_F16  ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16
                                        : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  const int line_bytes = boxes.line_length * bytes_of(dtype);
  const auto swizzle = line_bytes == 32   ? CU_TENSOR_MAP_SWIZZLE_32B
                       : line_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                          : CU_TENSOR_MAP_SWIZZLE_128B;
  CUtensorMap map{};
  check(driver().encode_tensor_map(&map, type, 4, boxes.data, boxes.lengths, boxes.strides_bytes,
                                   box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                   boxes.reads_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                     : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "encoding a tensor map");
  patch_small_tensor(map, span_bytes);
  return map;
}

bool can_map_output(const gmm_launch& launch) {
  // A store is clipped only in whole units of 16 bytes, so it would write past any other width.
  const auto is_whole = [&](const gmm_shape& shape) {
    return shape.n % (kMapAlignment / bytes_of(launch.output)) == 0;
  };
  return launch.d.layout == GMM_ROW_MAJOR && launch.d.alignment_bytes >= kMapAlignment &&
         (launch.shapes ? std::all_of(launch.shapes, launch.shapes + launch.groups, is_whole)
                        : is_whole(launch.shape));
}

MappedOperand map_operand(const gmm_launch& launch, Role role, int box_lines, Setup& setup) {
  const auto pick = [&](const auto& a, const auto& b, const auto& d) {
    return role == Role::kA ? a : role == Role::kB ? b : d;
  };
  const gmm_operand operand = pick(launch.a, launch.b, launch.d);
  const gmm_dtype dtype = pick(launch.input, launch.input, launch.output);
  const uint64_t element_bytes = bytes_of(dtype);
  const bool row_major = operand.layout == GMM_ROW_MAJOR;
  const auto lines = [&](const gmm_matrix& matrix, const gmm_shape& shape) {
    const uint64_t rows = pick(shape.m, shape.k, shape.m), cols = pick(shape.k, shape.n, shape.n);
    return row_major
               ? Lines{matrix.data, cols, rows, matrix.row_stride * element_bytes, role == Role::kA}
               : Lines{matrix.data, rows, cols, matrix.col_stride * element_bytes,
                       role == Role::kB};
  };

  MappedOperand mapped{};
  if (operand.list) {
    std::vector<CUtensorMap> maps(launch.groups);
    for (size_t group = 0; group < maps.size(); ++group) {
      const gmm_shape& shape = launch.shapes ? launch.shapes[group] : launch.shape;
      maps[group] =
          encode(dtype, box_lines, lines(operand.list[group], shape), Addressing::kWhole, 1, 0);
    }
    mapped.list = setup.upload(maps.data(), maps.size());
    return mapped;
  }

  const Raggedness all = raggedness(launch.form);
  const Ragged ragged = pick(all.a, all.b, all.d);
  if (ragged != Ragged::kNone) {
    const bool outer = (ragged == Ragged::kRows) == row_major;
    mapped.addressing = outer ? Addressing::kPackedOuter : Addressing::kPackedInner;
  } else if (launch.groups == 0) {
    return mapped;
  } else if (operand.group_stride != 0) {
    mapped.addressing = Addressing::kStacked;
  }
  mapped.map = encode(dtype, box_lines, lines(operand.first, launch.shape), mapped.addressing,
                      launch.groups, operand.group_stride * element_bytes);
  return mapped;
}

}  // namespace groupmm::sm90
