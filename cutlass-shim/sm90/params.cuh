// The Hopper kernels' arguments. All but the input type and layouts are chosen at run time.
#pragma once

#include "tensor_map.cuh"

namespace groupmm::sm90 {

struct Params {
  MappedOperand a, b, d;
  TileScheduler tiles;
  Output output;
  // If not 0, `b` has so many gates and then as many ups, and a block has a box of each.
  int gates;
  bool has_lists;    // see map_fetcher.cuh
  bool trims;        // see trimmer.cuh
  bool spreads;      // see scheduler.cuh
  bool d_is_mapped;  // otherwise `output.d` is written element by element
};

// How a kernel writes `d`.
struct Stores {
  int box_lines;   // 0 if it needs no tensor map
  int m_multiple;  // of a tile's height, where the map can clip it
  bool maps_only_plain = false;
};

inline bool has_plain_output(const gmm_launch& launch) {
  return launch.output != GMM_F32 && !launch.accumulate;
}

// It queues the set-up launches.
Params prepare(const Job& job, Stores stores);

}  // namespace groupmm::sm90
