// The kernel for ragged rows with a quantised B, which it dequantises in registers.
//
// The CTAs take tiles in turn. Each consumer warp has 16 of a tile's columns for all of its rows
// and all of K, so an element's sum does not depend on the other rows. It loads them through a
// pipeline of its own, as a stream-K warp does. A takes four times the bytes for each row, so it is
// shared.
#pragma once

#include "../stream_k/epilogue.cuh"
#include "../stream_k/offset_scheduler.cuh"
#include "epilogue.cuh"
#include "shared_a.cuh"

namespace groupmm::decode::round_robin {

// Its tile is one warp's.
template <class Input, class Mma_>
struct Config : stream_k::Config<Input, OffsetScheduler, Mma_::kBlockM, kMmaCols, Mma_::kMostWarps,
                                 Operands::kSharedA> {
  using Mma = Mma_;
};

template <class Config>
struct Control {
  Barriers<Config::Mma::kStagesOfA> barriers;
  WarpTile tiles[Config::kMostWarps][kTilesAhead];
};

struct Arguments {
  // `warps` counts the consumers, and `tiles_across` their tiles, in a multiple of that.
  Params params;
  OffsetScheduler::Arguments scheduler;
  // Shared memory begins with the stages of A, and has these after them.
  int stages_offset, control_offset, scheduler_offset;
};

// One consumer's share. A few SMs cannot keep memory busy, so a short last turn spreads each tile's
// columns over several CTAs. Their other warps get a tile past the last column.
template <int kWarpsTogether>
__device__ Tiles tiles_of_warp(const Params& params, int m_tiles, int warp) {
  const int warps = params.warps, cta = blockIdx.x, pairs = params.columns.pairs;
  const int all = pairs > 0 ? m_tiles * params.warps.div(params.tiles_across) : 0;
  int rest;
  const int turns = params.ctas.divmod(rest, all);
  const int each = round_up(ceil_div(warps, params.ctas / max(rest, 1)), kWarpsTogether);
  const int parts = ceil_div(warps, each);
  const int own = cta % parts * each + warp;
  const bool is_idle = warp >= each || own >= warps;
  using sm80::uniform;
  return {0,
          pairs,
          cta * warps + warp,
          params.ctas * warps,
          uniform(turns),
          uniform((all - rest + cta / parts) * warps + (is_idle ? warp : own)),
          uniform(is_idle ? pairs : 0),
          uniform(cta / parts < rest ? kMmaCols / 2 : 0)};
}

// `ahead` passes each tile from the warp's copies, which look it up, to its MMAs.
template <class Config>
__device__ __forceinline__ void consume(const Params& params, const OffsetScheduler& scheduler,
                                        const Tiles& tiles, SharedA<Config>& a, char* stages,
                                        WarpTile (&ahead)[kTilesAhead], int warp) {
  const int one_stage = Stage<Config>::bytes(params), count = tiles.with_part();
  QuantizedProducer<Config> producer(params, scheduler, tiles, {}, count * params.k_blocks, ahead);
  static_assert(kStages == 2);
#pragma unroll 1
  for (int stage = 0; stage <= one_stage; stage += one_stage) producer.load(stages + stage);

  const typename Config::Mma mma(warp, params.warps);
#pragma unroll 1
  for (unsigned stage = 0, index = 0; index < count; ++index) {
    __syncwarp();
    const WarpTile& tile = ahead[index % kTilesAhead];
    // The warps of a wgmma skip a tile only together.
    const int first_pair = tile.first_pair - warp % Config::Mma::kWarpsTogether * Config::kPairs;
    const int rows = sm80::uniform(first_pair < params.columns.pairs ? tile.m_tile.rows : 0);
    const TallEpilogue<Config> epilogue(params, TallEpilogue<Config>::read_terms(params, tile));
    Accumulators<Config> acc{};
    with_codes(params.quantized, [&](auto codes) {
      const int stage_k = specialized(params.quantized, codes).stage_k;
      const unsigned own = thread_index();
      producer.forget_lane();
#pragma unroll 1
      for (int k_block = 0; k_block < params.k_blocks; ++k_block, stage ^= one_stage) {
        cutlass::arch::cp_async_wait<kStages - 1>();
        if (rows > 0) {
          const uint32_t address = __cvta_generic_to_shared(stages + stage);
          dequantize_stage<typename Config::Input>(
              params, codes, own, address, k_block, [&](StepOfB& b, int) {
                a.consume([&](uint32_t step) { mma.multiply(b, step, rows, acc); });
              });
        } else {
#pragma unroll 1
          for (int k = min(stage_k, params.k - k_block * stage_k); k > 0; k -= kStepK) {
            a.consume([&](uint32_t) { mma.skip(); });
          }
        }
        producer.load(stages + stage, codes);
      }
    });
    epilogue.store(tile, acc);
  }
  __syncwarp();
  mma.finish();
}

template <class Config>
__global__ void __launch_bounds__((kProducerWarps + Config::kMostWarps) * kWarpSize, 1)
    gemm_kernel(GROUPMM_GRID_CONSTANT Arguments arguments) {
  extern __shared__ __align__(1024) char shared[];
  const Params& params = arguments.params;
  auto& control = *reinterpret_cast<Control<Config>*>(shared + arguments.control_offset);
  control.barriers.init(Config::Mma::kTeamWarps, params.warps);
  pdl_wait();
  pdl_launch_dependents();
  const OffsetScheduler scheduler(arguments.scheduler, params, shared + arguments.scheduler_offset);
  const int warp = sm80::uniform(threadIdx.x / kWarpSize), consumer = warp - kProducerWarps;
  const Tiles tiles = tiles_of_warp<Config::Mma::kWarpsTogether>(
      params, sm80::uniform(scheduler.m_tiles()), max(consumer, 0));
  const GroupSource& groups = arguments.scheduler.groups;
  if (groups.writes_tail) {
    Epilogue<Config>(params, scheduler, nullptr, tiles).zero_rows(scheduler.rows(), groups.shape.m);
  }

  SharedA<Config> a(params, control.barriers, shared);
  if (consumer >= 0) {
    Config::Mma::become_consumer();
    const int own = arguments.stages_offset + consumer * kStages * Stage<Config>::bytes(params);
    consume(params, scheduler, tiles, a, shared + own, control.tiles[consumer], consumer);
  } else {
    Config::Mma::become_producer();
    a.produce(scheduler, tiles, warp);
  }
}

}  // namespace groupmm::decode::round_robin
