// Operands as the copy engine sees them: one 4-D tensor map each, or one per entry of a list.
//
// Where groups are packed along the outer dimension, coordinate
//     (inner, kClip - length + i, kClip, start + length)
// is line `start + i`, and is out of bounds from i = length on. So the hardware clips stores and
// zero-fills loads at a group's end, and no map is ever rewritten. The third dimension's stride
// cancels kClip modulo 2^64. NVIDIA does not document that wrap-around, but Triton relies on it
// too. Moving the base address back instead faults when a box lies wholly outside the tensor.
#pragma once

#include "setup.cuh"

namespace groupmm::sm90 {

// The factors move in boxes of 64 lines, which span the 128-byte swizzle.
constexpr int kBoxSize = 64, kLineBytes = 128;
constexpr int kClip = 1 << 30;
constexpr int kMapAlignment = 16;  // bytes

constexpr int bytes_of(gmm_dtype dtype) { return dtype == GMM_F32 ? 4 : dtype == GMM_E4M3 ? 1 : 2; }

// A tensor, and the boxes in which it moves. Their lines span a swizzle: 32, 64 or 128 bytes.
struct Boxes {
  void* data;
  cuuint64_t lengths[4], strides_bytes[3];  // innermost first, whose stride is one element
  int line_length, lines;
  bool reads_ahead = true;  // whether L2 also fetches what follows each line of a box
};

CUtensorMap encode_boxes(gmm_dtype dtype, const Boxes& boxes, uint64_t span_bytes);

enum class Addressing { kWhole, kStacked, kPackedOuter, kPackedInner };

struct MappedOperand {
  CUtensorMap map;
  const CUtensorMap* list;  // in the workspace
  Addressing addressing;
};

enum class Role { kA, kB, kD };

// The operand is row- or column-major and 16-byte aligned. Its boxes are 128 bytes wide.
MappedOperand map_operand(const gmm_launch& launch, Role role, int box_lines, Setup& setup);

bool can_map_output(const gmm_launch& launch);

// The corner of one group's matrix.
struct Cursor {
  const CUtensorMap* map = nullptr;
  int inner, outer, wrap, slice;

  // `length` is how far along the ragged dimension the tile may reach.
  __device__ void move_to(const MappedOperand& operand, const Tile& tile, int length) {
    map = operand.list ? operand.list + tile.group : &operand.map;
    inner = operand.addressing == Addressing::kPackedInner ? tile.start : 0;
    slice = operand.addressing == Addressing::kStacked ? tile.group : 0;
    outer = wrap = 0;
    if (operand.addressing == Addressing::kPackedOuter) {
      outer = kClip - length;
      wrap = kClip;
      slice = tile.start + length;
    }
  }
};

}  // namespace groupmm::sm90
