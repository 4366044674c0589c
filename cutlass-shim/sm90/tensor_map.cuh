// TMA descriptors (tensor maps): one 4-D map for each operand, or for each entry of a list.
//
// Where groups are packed along the outer dimension, coordinate
//     (inner, kClipExtent - length + i, kClipExtent, start + length)
// is outer index `start + i`, and is out of bounds from i = length on. So TMA clips stores and
// zero-fills loads at a group's end, and no map is ever rewritten. The third dimension's stride
// cancels kClipExtent modulo 2^64. NVIDIA does not document that wrap-around, but Triton relies on
// it too. Moving the base address back instead faults when a box lies wholly outside the tensor.
#pragma once

#include "setup.cuh"

namespace groupmm::sm90 {

// A TMA box of A or B is 64 along the outer dimension, and one 128-byte swizzle along the inner.
constexpr int kBoxSize = 64, kSwizzleBytes = 128;
constexpr int kClipExtent = 1 << 30;
constexpr int kMapAlignment = 16;  // bytes

// Throws for a type that no Hopper kernel moves.
int bytes_of(gmm_dtype dtype);

// A tensor and the shape of its TMA boxes, whose inner size is a swizzle: 32, 64 or 128 bytes.
struct Boxes {
  void* data;
  cuuint64_t lengths[4], strides_bytes[3];  // innermost first, whose stride is one element
  int box_inner, box_outer;
  bool promotes_256_bytes = true;  // whether L2 promotion is 256 bytes, and not 128
};

CUtensorMap encode_boxes(gmm_dtype dtype, const Boxes& boxes, uint64_t span_bytes);

enum class Addressing { kSingle, kStacked, kRaggedOuter, kRaggedInner };

struct MappedOperand {
  CUtensorMap map;
  const CUtensorMap* list;  // in the workspace
  Addressing addressing;
};

enum class Role { kA, kB, kD };

// The operand is row- or column-major and 16-byte aligned. Its boxes are 128 bytes wide.
MappedOperand map_operand(const gmm_gemm& gemm, Role role, int box_outer, Setup& setup);

bool can_map_output(const gmm_gemm& gemm);

// The TMA coordinates of the first element of one group's matrix.
struct TmaCoord {
  const CUtensorMap* map = nullptr;
  int inner, outer, coord2, batch;

  // `length` is how far along the ragged dimension the tile may reach.
  __device__ void move_to(const MappedOperand& operand, const Tile& tile, int length) {
    map = operand.list ? operand.list + tile.group : &operand.map;
    inner = operand.addressing == Addressing::kRaggedInner ? tile.start : 0;
    batch = operand.addressing == Addressing::kStacked ? tile.group : 0;
    outer = coord2 = 0;
    if (operand.addressing == Addressing::kRaggedOuter) {
      outer = kClipExtent - length;
      coord2 = kClipExtent;
      batch = tile.start + length;
    }
  }
};

}  // namespace groupmm::sm90
