// The MMA loop of one consumer warpgroup: 64 columns by the tile's rows, over the whole depth.
// Whatever the tile's height, an element's terms are added in the same order.
#pragma once

#ifdef __CUDA_ARCH__  // the host's pass would spend half a minute reading them
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#endif
#include <utility>

#include "scheduler.cuh"
#include "steps.cuh"

namespace groupmm::sm90 {

// wgmma's layout: `values[4 * i + 2 * c + r]` is row `8 * i + 2 * (lane % 4) + r` and column
// `16 * warp + lane / 4 + 8 * c`.
struct Sums {
  static constexpr int kCount = kBoxSize * kMaxRows / kWarpgroupSize;
  float values[kCount];
};

// ptxas wants each wgmma to fit the registers that a thread starts with, so with four warpgroups a
// tile taller than `kTallestMma` takes two.
template <class Input, Major kMajorA, Major kMajorB, int kTallestMma>
class MmaLoop {
 public:
  __device__ MmaLoop(Shared& shared, int consumer)
      : stages_(shared),
        a_(describe(shared.stages[0].a)),
        b_(describe(&shared.stages[0].b[consumer])) {}

  template <class Epilogue, class Last>
  __device__ __forceinline__ void multiply(const Tile& tile, Epilogue& epilogue,
                                           Last in_last_step) {
    if (tile.k > 0) {
      choose_height<height_step(0), kMaxRows>(tile, epilogue, in_last_step);
      return;
    }
    in_last_step();
    Sums zeros{};
    epilogue.take(tile, zeros.values);
  }

  template <class Epilogue>
  __device__ __forceinline__ void skip(const Tile& tile, Epilogue& epilogue) {
    stages_.skip(ceil_div(tile.k, kBoxSize), [&] { epilogue.advance(); });
  }

 private:
  // Every height is its own loop. Rows along the unit stride come in whole boxes, and a tile of up
  // to half the rows waits for its loads whatever its height.
  static constexpr int height_step(int height) {
    return kMajorA == Major::MN ? kBoxSize : height <= kHalfRows ? 2 * kRowStep : kRowStep;
  }

  template <int kLow, int kHigh, class... Rest>
  __device__ __forceinline__ void choose_height(const Tile& tile, Rest&... rest) {
    constexpr int kStep = height_step((kLow + kHigh) / 2),
                  kMiddle = (kLow + kHigh) / 2 / kStep * kStep;
    if constexpr (kLow == kHigh) {
      run<kLow>(tile, rest...);
    } else if (tile.m > kMiddle) {
      choose_height<kMiddle + height_step(kMiddle + 1), kHigh>(tile, rest...);
    } else {
      choose_height<kLow, kMiddle>(tile, rest...);
    }
  }

  // One slice of so many rows from `kFirst` on.
  template <int kFirst, size_t... kLive>
  __device__ __forceinline__ void fma(int slice, float* values, ScaleOut old_sums,
                                      std::index_sequence<kLive...>) const {
    using Shape = cute::Shape<cute::_64, cute::Int<2 * sizeof...(kLive)>, cute::Int<kMmaDepth>>;
    using Atom =
        decltype(cute::GMMA::ss_op_selector<Input, Input, float, Shape, kMajorB, kMajorA>());
    Atom::fma(moved(b_, offset<kMajorB>(slice)),
              moved(a_, offset<kMajorA>(slice) + (kFirst * kLineBytes >> 4)),
              values[kFirst / 2 + kLive]..., old_sums);
  }

  template <int kHeight, class Epilogue, class Last>
  __device__ __forceinline__ void run(const Tile& tile, Epilogue& epilogue, Last in_last_step) {
    constexpr int kTop = kHeight <= kTallestMma ? kHeight : kMaxRows / 2;
    // If heights shared these, ptxas would at times copy one in flight, and serialise every wgmma.
    float values[kHeight / 2];
    const auto multiply = [&](int slice, ScaleOut old_sums) {
      fma<0>(slice, values, old_sums, std::make_index_sequence<kTop / 2>());
      if constexpr (kTop < kHeight) {
        fma<kTop>(slice, values, old_sums, std::make_index_sequence<(kHeight - kTop) / 2>());
      }
    };
    run_steps(stages_, tile.k, multiply, [&] { epilogue.advance(); }, in_last_step);
#pragma unroll
    for (int i = 0; i < kHeight / 2; ++i) cute::warpgroup_fence_operand(values[i]);
    epilogue.take(tile, values);
  }

  // From the first stage's descriptor to one MMA's slice of the current stage.
  template <Major kMajor>
  __device__ uint32_t offset(int slice) const {
    constexpr int kSliceBytes = kMmaDepth * (kMajor == Major::K ? sizeof(Input) : kLineBytes);
    return stages_.slot() * (sizeof(Stage) >> 4) + slice * (kSliceBytes >> 4);
  }

  StageReader stages_;
  const uint64_t a_, b_;
};

// For each tile, the epilogue is told to `prepare`, to `advance` with the tile before in each step
// but the last, to `catch_up` with it in the last, to `take` the sums, and to `store` them.
template <class Input, Major kMajorA, Major kMajorB, class Epilogue, int kTallestMma = kMaxRows>
__device__ __forceinline__ void run_consumer(const Params& params, Shared& shared, int consumer) {
  TileReader tiles(params);
  MmaLoop<Input, kMajorA, kMajorB, kTallestMma> mma(shared, consumer);
  Epilogue epilogue(params, shared, consumer);
  Tile tile, next;
  const auto look_ahead = [&] {
    epilogue.catch_up();
    tiles.next(shared, next);
  };
  for (look_ahead(); (tile = next).group >= 0;) {
    if (consumer < live_consumers(params, tile)) {
      epilogue.prepare(tile);
      mma.multiply(tile, epilogue, look_ahead);
      epilogue.store(tile);
    } else {
      mma.skip(tile, epilogue);
      look_ahead();
    }
  }
  epilogue.finish();
}

}  // namespace groupmm::sm90
