// The Hopper kernel's arguments. All but the input type and layouts are chosen at run time.
#pragma once

#include "tensor_map.cuh"

namespace groupmm::sm90 {

struct Params {
  MappedOperand a, b, d;
  TileSource tiles;
  Output output;
  bool has_lists;    // see map_fetcher.cuh
  bool trims;        // see trimmer.cuh
  bool d_is_mapped;  // otherwise `output.d` is written element by element
};

}  // namespace groupmm::sm90
