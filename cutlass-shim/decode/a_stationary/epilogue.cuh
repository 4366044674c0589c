// The warps for the epilogue. They take the tiles' MMAs in turn, and add up the consumers' partial
// sums in the order of K, so a row's bits do not depend on the other rows.
#pragma once

#include "../round_robin/epilogue.cuh"
#include "share.cuh"

namespace groupmm::decode::a_stationary {

// `first` is this lane's vector of the first slice.
template <class Config>
__device__ __forceinline__ Accumulators<Config> sum_of_slices(uint32_t first, int slices,
                                                              int rows) {
  Accumulators<Config> acc{};
#pragma unroll
  for (int m = 0; m < Config::kMmasM; ++m) {
    if (m > 0 && rows <= m * kMmaRows) break;
    const uint32_t own = first + m * Config::kMmaSumsBytes;
    const auto add = [&](int slice) {
      const float4 sums = in_shared<float4>(own + slice * Config::kSumsBytes);
      for (int i = 0; i < 4; ++i) acc[4 * m + i] += (&sums.x)[i];
    };
    int slice = 0;
#pragma unroll 1
    for (; slice + 4 <= slices; slice += 4) {
      for (int i = 0; i < 4; ++i) add(slice + i);
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (slice + i < slices) add(slice + i);
    }
  }
  return acc;
}

template <class Config>
__device__ __forceinline__ void finish_tiles(const Arguments& arguments, const Share& share,
                                             uint32_t ring, int warp) {
  using Epilogue = round_robin::TallEpilogue<Config>;
  const Params& params = arguments.params;
  const int turn = arguments.epilogue_warps;
  RingPosition stage(arguments, ring);
  int mma = warp;  // counts from the first of the stage's
  share.for_each_m_tile([&](const MTile& m_tile, int first, int count) {
#pragma unroll 1
    for (int index = first; index < first + count; ++index, stage.advance()) {
#pragma unroll 1
      for (; mma < arguments.mmas; mma += turn) {
        const WarpTile tile{m_tile, 8 * (index * arguments.mmas + mma)};
        const Epilogue epilogue(params, Epilogue::read_terms(params, tile));
        stage.header().summed.wait(stage.phase());
        const uint32_t sums = stage.address() + arguments.sums_offset + lane() * kVectorBytes +
                              mma * arguments.slices * Config::kSumsBytes;
        auto acc = sum_of_slices<Config>(sums, arguments.slices, m_tile.rows);
        stage.header().full.arrive();
        epilogue.store(tile, acc);
      }
      mma -= arguments.mmas;
    }
  });
}

}  // namespace groupmm::decode::a_stationary
