// The Hopper kernels' arguments. All but the input type and layouts are chosen at run time.
#pragma once

#include "tensor_map.cuh"

namespace groupmm::sm90 {

struct Params {
  MappedOperand a, b, d;
  TileSource tiles;
  Output output;
  // If not 0, `b` has so many gates and then as many ups, and a block has a box of each.
  int gates;
  bool has_lists;    // see map_fetcher.cuh
  bool trims;        // see trimmer.cuh
  bool spreads;      // see scheduler.cuh
  bool d_is_mapped;  // otherwise `output.d` is written element by element
};

// The copy engine takes as long over rows past a tile's end as over real ones, so where tiles can
// be shorter than whole boxes, `a` comes in smaller ones.
__host__ __device__ constexpr int rows_per_load(gmm_dtype input, bool is_row_major) {
  return input != GMM_E4M3 && is_row_major ? kBoxSize / 2 : kBoxSize;
}

// How a kernel writes `d`.
struct Stores {
  int box_lines;                 // 0 if it needs no tensor map
  int row_granule;               // of a tile's height, where the map can clip it
  bool maps_only_plain = false;  // 16 bits, and not added to
};

// It queues the set-up launches.
Params prepare(const Job& job, Stores stores);

}  // namespace groupmm::sm90
