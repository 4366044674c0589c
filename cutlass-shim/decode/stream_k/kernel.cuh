// The stream-K decode kernel, for GEMMs whose time goes to reading weights.
//
// Each CTA has an equal share of the tiles, and each of its warps an equal share of their k-blocks,
// with a pipeline of its own. A tile that several warps share is summed in the order of its
// k-blocks by the warp that began it.
#pragma once

#include "dequantizer.cuh"
#include "epilogue.cuh"
#include "mma.cuh"
#include "offset_scheduler.cuh"
#include "producer.cuh"
#include "slot_scheduler.cuh"

namespace groupmm::decode::stream_k {

template <class Config>
struct Arguments {
  Params params;
  typename Config::Scheduler::Arguments scheduler;
  int resident_rows;
  // Shared memory begins with the scheduler's part, and has these after it.
  int terms_offset, resident_offset, stages_offset;
};

// The whole CTA calls it. `prepare` runs once the first copies are under way.
template <class Config, class Prepare>
__device__ __forceinline__ void compute(const Params& params,
                                        const typename Config::Scheduler& scheduler,
                                        const Epilogue<Config>& epilogue, const Tiles& tiles,
                                        const char* resident_a, char* all_stages, Prepare prepare) {
  using Sums = Accumulators<Config>;
  const int warp = sm80::uniform(threadIdx.x / kWarpSize), one_stage = Stage<Config>::bytes(params);
  const int warp_bytes = kStages * one_stage;
  char* const stages = all_stages + warp * warp_bytes;

  const int all = tiles.with_part() * params.k_blocks, each = ceil_div(all, params.warps);
  int left = max(0, min(each, all - warp * each));
  Cursor at;
  at.tile = params.k_blocks.divmod(at.k_block, warp * each);

  std::conditional_t<Config::kDequantizes, QuantizedProducer<Config>, Producer<Config>> producer(
      params, scheduler, tiles, at, left);
#pragma unroll 1
  for (int stage = 0; stage < warp_bytes; stage += one_stage) producer.load(stages + stage);
  prepare();

  std::conditional_t<Config::kDequantizes, DequantizingMma<Config>, WarpMma<Config>> mma(
      params, resident_a);
  Sums borrowed{};  // of a tile that an earlier warp began
#pragma unroll 1
  for (int stage = 0;; ++at.tile, at.k_block = 0) {
    const int count = min(left, params.k_blocks - at.k_block);
    const bool owns = count > 0 && at.k_block == 0;
    if (count > 0 && at.find<Config>(params, scheduler, tiles))
      mma.enter_m_tile(scheduler, at.m_tile);
    const auto bias = owns ? epilogue.read_bias(at) : typename Epilogue<Config>::Bias{};
    Sums acc{};
    const auto mainloop = [&](auto... codes) {
#pragma unroll 1
      for (int k_block = at.k_block; k_block < at.k_block + count; ++k_block) {
        cutlass::arch::cp_async_wait<kStages - 1>();
        mma.multiply(stages + stage, k_block, acc, codes...);
        producer.load(stages + stage, codes...);
        stage = stage + one_stage == warp_bytes ? 0 : stage + one_stage;
      }
    };
    if constexpr (Config::kDequantizes) {
      with_codes(params.quantized, mainloop);
    } else {
      mainloop();
    }
    left -= count;
    if (!owns) borrowed = acc;
    if (left == 0) {
      // The pipeline has drained, so its stages are free.
      static_assert(sizeof(Sums) * kWarpSize <= Stage<Config>::kA);
      float* const passed = reinterpret_cast<float*>(stages) + lane();
#pragma unroll
      for (int i = 0; i < Sums::kCount; ++i) passed[i * kWarpSize] = borrowed[i];
      __syncthreads();
      const float* later = passed;
#pragma unroll 2
      for (int done = count; owns && done < params.k_blocks; done += each) {
        later += warp_bytes / sizeof(float);
#pragma unroll
        for (int i = 0; i < Sums::kCount; ++i) acc[i] += later[i * kWarpSize];
      }
    }
    if (owns) epilogue.store(at, bias, acc);
    if (left == 0) break;
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::kMostWarps* kWarpSize, 1)
    gemm_kernel(GROUPMM_GRID_CONSTANT Arguments<Config> arguments) {
  using Scheduler = typename Config::Scheduler;
  extern __shared__ __align__(1024) char shared[];
  const Params& params = arguments.params;
  char* const resident = shared + arguments.resident_offset;
  const ResidentA resident_a(params, arguments.resident_rows, resident);
  pdl_wait();
  pdl_launch_dependents();
  const Scheduler scheduler(arguments.scheduler, params, shared);
  if constexpr (Config::kQuantizes) resident_a.load();

#pragma unroll 1
  for (int part = blockIdx.x;; part += gridDim.x) {
    const Tiles tiles =
        scheduler.sums()
            ? Tiles::of_columns(params, scheduler.m_tiles(), part * params.pairs_across)
            : Tiles::in_turn<Config::kPairs>(params, scheduler.m_tiles());
    const Epilogue<Config> epilogue(
        params, scheduler, reinterpret_cast<float2*>(shared + arguments.terms_offset), tiles);
    compute(params, scheduler, epilogue, tiles, resident, shared + arguments.stages_offset, [&] {
      if (!Config::kQuantizes || part != blockIdx.x) return;
      cutlass::arch::cp_async_wait<kStages>();
      resident_a.quantize();
      __syncthreads();
    });
    if constexpr (Scheduler::kReadsIds) {
      if (!scheduler.sums()) return;
      __syncthreads();
      epilogue.store_sums();
      if ((part + gridDim.x) * params.pairs_across >= params.columns.pairs) return;
      __syncthreads();
    } else {
      const GroupSource& groups = arguments.scheduler.groups;
      if (groups.writes_tail) epilogue.zero_rows(scheduler.rows(), groups.shape.m);
      return;
    }
  }
}

}  // namespace groupmm::decode::stream_k
