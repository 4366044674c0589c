// The mainloop of one consumer warpgroup, which computes 64 columns of the tile for all of its
// rows. Whatever the tile's M, an element's terms are added in the same order.
#pragma once

#ifdef __CUDA_ARCH__  // The host pass would spend half a minute reading them.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#endif
#include <utility>

#include "k_loop.cuh"
#include "scheduler.cuh"

namespace groupmm::sm90 {

// wgmma's layout: `values[4 * i + 2 * c + r]` is row `8 * i + 2 * (lane % 4) + r` and column
// `16 * warp + lane / 4 + 8 * c`.
struct Accumulators {
  static constexpr int kCount = kBoxSize * kMaxRows / kWarpgroupSize;
  float values[kCount];
};

// ptxas wants each wgmma to fit the registers that a thread starts with. With four warpgroups, a
// tile of more than `kMaxMmaRows` rows therefore takes two instructions for each k-step.
//
// If the CTAs split the rows, the accumulators hold the CTA's rows twice, once for each half of the
// columns, and `kRows` below counts both.
template <class Input, Major kMajorA, Major kMajorB, bool kSplit, int kMaxMmaRows>
class Mainloop {
 public:
  __device__ Mainloop(SharedStorage& shared, int consumer)
      : stages_(shared),
        a_(smem_descriptor(kSplit ? +shared.stages[0].b : +shared.stages[0].a)),
        b_(smem_descriptor((kSplit ? +shared.stages[0].a : +shared.stages[0].b) + consumer)) {}

  template <class Epilogue, class Last>
  __device__ __forceinline__ void multiply(const Tile& tile, Epilogue& epilogue,
                                           Last in_last_k_block) {
    if (tile.k > 0) {
      dispatch_rows<row_multiple(0), kMaxRows>(tile, epilogue, in_last_k_block);
      return;
    }
    in_last_k_block();
    Accumulators zeros{};
    epilogue.take(tile, zeros.values);
  }

  template <class Epilogue>
  __device__ __forceinline__ void skip(const Tile& tile, Epilogue& epilogue) {
    stages_.skip(ceil_div(tile.k, kBoxSize), [&] { epilogue.advance(); });
  }

 private:
  // Each M of a tile has a loop of its own, so M is rounded up. An M-major A comes in whole boxes,
  // and a tile of up to 128 rows is bound by its loads whatever its M.
  static constexpr int row_multiple(int rows) {
    if (kSplit) return 2 * (kMajorA == Major::MN ? kBoxSize : kRowMultiple);
    return kMajorA == Major::MN ? kBoxSize : rows <= kHalfRows ? 2 * kRowMultiple : kRowMultiple;
  }

  template <int kLow, int kHigh, class... Rest>
  __device__ __forceinline__ void dispatch_rows(const Tile& tile, Rest&... rest) {
    constexpr int kMultiple = row_multiple((kLow + kHigh) / 2),
                  kMiddle = (kLow + kHigh) / 2 / kMultiple * kMultiple;
    if constexpr (kLow == kHigh) {
      run<kLow>(tile, rest...);
    } else if (tile.m > kMiddle >> kSplit) {
      dispatch_rows<kMiddle + row_multiple(kMiddle + 1), kHigh>(tile, rest...);
    } else {
      dispatch_rows<kLow, kMiddle>(tile, rest...);
    }
  }

  // One MMA k-step, for the accumulators' rows from `kFirst` on.
  template <int kFirst, size_t... kLive>
  __device__ __forceinline__ void fma(int k_step, float* values, ScaleOut scale_d,
                                      std::index_sequence<kLive...>) const {
    using Shape = cute::Shape<cute::_64, cute::Int<2 * sizeof...(kLive)>, cute::Int<kMmaK>>;
    using Atom =
        decltype(cute::GMMA::ss_op_selector<Input, Input, float, Shape, kMajorB, kMajorA>());
    constexpr int kCol = kSplit && kFirst > 0 ? kCtaN : 0, kRow = kSplit ? 0 : kFirst;
    Atom::fma(advanced(b_, offset<kMajorB>(k_step) + (kCol * kSwizzleBytes >> 4)),
              advanced(a_, offset<kMajorA>(k_step) + (kRow * kSwizzleBytes >> 4)),
              values[kFirst / 2 + kLive]..., scale_d);
  }

  template <int kRows, class Epilogue, class Last>
  __device__ __forceinline__ void run(const Tile& tile, Epilogue& epilogue, Last in_last_k_block) {
    constexpr int kTop = kSplit ? kRows / 2 : kRows <= kMaxMmaRows ? kRows : kMaxRows / 2;
    // If the loops shared these, ptxas would at times copy one in flight, and serialise every
    // wgmma.
    float values[kRows / 2];
    const auto multiply = [&](int k_step, ScaleOut scale_d) {
      fma<0>(k_step, values, scale_d, std::make_index_sequence<kTop / 2>());
      if constexpr (kTop < kRows) {
        fma<kTop>(k_step, values, scale_d, std::make_index_sequence<(kRows - kTop) / 2>());
      }
    };
    run_k_loop(stages_, tile.k, multiply, [&] { epilogue.advance(); }, in_last_k_block);
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) cute::warpgroup_fence_operand(values[i]);
    epilogue.take(tile, values);
  }

  // The offset from the first stage's descriptor to a k-step of the current stage, in 16 bytes.
  template <Major kMajor>
  __device__ uint32_t offset(int k_step) const {
    constexpr int kKStepBytes = kMmaK * (kMajor == Major::K ? sizeof(Input) : kSwizzleBytes);
    return stages_.index() * (sizeof(Stage) >> 4) + k_step * (kKStepBytes >> 4);
  }

  StageConsumer stages_;
  const uint64_t a_, b_;
};

// An epilogue overlaps the next tile's mainloop through six calls. `prepare` comes before a tile.
// `advance`, in each k-block but the last, may go on with the previous tile, and `drain`, in the
// last, must finish it. `take` then receives the accumulators, and `store` follows. `finish` comes
// after the last tile.
template <class Input, Major kMajorA, Major kMajorB, Gather kGather, class Epilogue,
          int kMaxMmaRows = kMaxRows>
__device__ __forceinline__ void run_consumer(const Params& params, SharedStorage& shared,
                                             int consumer) {
  TileReader tiles(params);
  Mainloop<Input, kMajorA, kMajorB, kSplitsRows<kGather>, kMaxMmaRows> mainloop(shared, consumer);
  Epilogue epilogue(params, shared, consumer);
  Tile tile, next;
  const auto look_ahead = [&] {
    epilogue.drain();
    tiles.next(shared, next);
  };
  for (look_ahead(); (tile = next).group >= 0;) {
    if (consumer < live_consumers<kGather>(params, tile)) {
      epilogue.prepare(tile);
      mainloop.multiply(tile, epilogue, look_ahead);
      epilogue.store(tile);
    } else {
      mainloop.skip(tile, epilogue);
      look_ahead();
    }
  }
  epilogue.finish();
}

}  // namespace groupmm::sm90
