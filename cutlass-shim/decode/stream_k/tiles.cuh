// Which tiles a CTA has, and a warp's position among their k-blocks.
#pragma once

#include "params.cuh"

namespace groupmm::decode::stream_k {

// Tiles are numbered along N first, within a range of B's pairs of columns.
struct Tiles {
  int first_pair, end_pair;
  int first, step, count;
  // A last one past those is only so many pairs of a tile, from the one at `part_offset`.
  int part_tile, part_offset, part_pairs;

  __device__ int with_part() const { return count + (part_pairs > 0); }

  // The CTAs take tiles in turn. They then read neighbouring memory at any moment, and share the
  // rows of a hot group. A few SMs cannot keep memory busy, so a short last turn splits its tiles.
  template <int kPairs>
  __device__ static Tiles in_turn(const Params& params, int m_tiles) {
    const int all = params.columns.pairs > 0 ? m_tiles * params.tiles_across : 0, cta = blockIdx.x;
    int rest, halvings = 0;
    const int turns = params.ctas.divmod(rest, all);
#pragma unroll
    for (int parts = 2; parts < kPairs; parts *= 2) halvings += rest * parts <= params.ctas;
    const int own = cta >> halvings, pairs = kPairs >> halvings;
    return {0,
            params.columns.pairs,
            cta,
            params.ctas,
            turns,
            all - rest + own,
            (cta - (own << halvings)) * pairs,
            own < rest ? pairs : 0};
  }

  // To sum a token's slots, a CTA must have all M-tiles of its columns.
  __device__ static Tiles of_columns(const Params& params, int m_tiles, int first_pair) {
    const int end_pair = min(first_pair + params.pairs_across, params.columns.pairs);
    return {first_pair, end_pair, 0, 1, m_tiles * params.tiles_across};
  }
};

struct Cursor {
  int tile, k_block;  // `tile` counts among the CTA's own
  int m_index = -1, first_pair, end_pair;
  MTile m_tile;

  // Looks `tile` up, and returns whether it is in another M-tile than the last one.
  template <class Config>
  __device__ __forceinline__ bool find(const Params& params,
                                       const typename Config::Scheduler& scheduler,
                                       const Tiles& tiles) {
    const bool is_part = tile == tiles.count;
    const int before = m_index;
    int n_tile;
    m_index = params.tiles_across.divmod(
        n_tile, is_part ? tiles.part_tile : tiles.first + tile * tiles.step);
    first_pair = tiles.first_pair + n_tile * Config::kPairs + (is_part ? tiles.part_offset : 0);
    end_pair = min(tiles.end_pair, first_pair + (is_part ? tiles.part_pairs : Config::kPairs));
    if (m_index == before) return false;
    m_tile = scheduler.m_tile(m_index);
    return true;
  }
};

}  // namespace groupmm::decode::stream_k
