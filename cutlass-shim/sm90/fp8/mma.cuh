// The MMA loop of one consumer warpgroup of the FP8 kernel.
//
// The tensor cores add FP8 products to about 14 bits, so they sum only one step of 128 at a time.
// That is scaled and added in f32, while the other consumer has the tensor cores.
#pragma once

#include <utility>

#include "step_scales.cuh"

namespace groupmm::sm90::fp8 {

template <bool kHasBlocks>
class MmaLoop {
 public:
  __device__ MmaLoop(const Scales& scales, Shared& shared, int consumer)
      : scales_(scales),
        stages_(shared),
        consumer_(consumer),
        first_box_(describe(shared.stages[0].a)) {}

  __device__ void skip(const Tile& tile) {
    stages_.skip(ceil_div(tile.k, kStepDepth), [] {});
  }

  __device__ int last_slot() const { return (stages_.slot() + kStages - 1) % kStages; }

  __device__ __forceinline__ void multiply(const Tile& tile, bool keeps_last_stage,
                                           TileSums& sums) {
    keeps_last_stage_ = keeps_last_stage;
    if (tile.k == 0) {
      clear_from<0>(sums[0]);
      clear_from<0>(sums[1]);
    } else if (tile.m > 3 * kBoxSize) {
      run<kBlockCols, kBlockCols>(tile, sums);
    } else if (tile.m > 2 * kBoxSize) {
      run<kBlockCols, kBoxSize>(tile, sums);
    } else if (tile.m > kBoxSize) {
      run<kBlockCols, 0>(tile, sums);
    } else {
      run<kBoxSize, 0>(tile, sums);
    }
  }

 private:
  static constexpr int kStageUnits = sizeof(Stage) >> 4, kBoxUnits = kBoxBytes >> 4;

  // The first step is apart, so that no zeros have to be set before the tensor cores start.
  template <int kFirstCols, int kSecondCols>
  __device__ __forceinline__ void run(const Tile& tile, TileSums& sums) {
    const int first_row = a_box(0, kFirstCols) * kBoxSize;
    StepScales<kHasBlocks> scales(scales_, tile, first_row,
                                  a_box(1, kSecondCols) * kBoxSize - first_row);
    stage_ = moved(first_box_, stages_.slot() * kStageUnits);
    own_box_ = moved(stage_, consumer_ * kBoxUnits);
    stages_.await();
    add_step<kFirstCols, kSecondCols, true>(scales, 0, tile.k, sums);
#pragma unroll 1
    for (int step = 1, left = tile.k - kStepDepth; left > 0; ++step, left -= kStepDepth) {
      add_step<kFirstCols, kSecondCols, false>(scales, step, left, sums);
    }
    clear_from<kFirstCols>(sums[0]);
    clear_from<kSecondCols>(sums[1]);
  }

  template <int kFirstCols, int kSecondCols, bool kBegins>
  __device__ __forceinline__ void add_step(StepScales<kHasBlocks>& scales, int step, int left,
                                           TileSums& sums) {
    add_piece<0, kFirstCols, kBegins, kSecondCols == 0>(scales, step, left, sums[0]);
    if constexpr (kSecondCols > 0)
      add_piece<1, kSecondCols, kBegins, true>(scales, step, left, sums[1]);
  }

  // Zeros that were set before the loop would hold their registers through it.
  template <int kCol>
  __device__ __forceinline__ static void clear_from(PieceSums& sums) {
#pragma unroll
    for (int i = kCol / 2; i < PieceSums::kCount; ++i) {
      asm volatile("mov.b32 %0, 0;" : "=f"(sums.values[i]));
    }
  }

  __device__ int a_box(int piece, int cols) const {
    return piece * kConsumers + (cols == kBlockCols ? consumer_ : 0);
  }

  // The descriptors move on now. Made from the slot, they would hold up the next step's first MMA.
  __device__ void advance() {
    stages_.advance();
    const uint32_t units = stages_.slot() > 0 ? kStageUnits : (1 - kStages) * kStageUnits;
    stage_ = moved(stage_, units);
    own_box_ = moved(own_box_, units);
  }

  // Whatever can is done while the tensor cores are busy, the wait for the next stage too.
  template <int kPiece, int kCols, bool kBegins, bool kEndsStep>
  __device__ __forceinline__ void add_piece(StepScales<kHasBlocks>& scales, int step, int left,
                                            PieceSums& sums) {
    const int slot = stages_.slot();
    const bool goes_on = left > kStepDepth;
    float partial[kCols / 2], factors[2];
    constexpr bool kIsWide = kCols == kBlockCols;
    issue<kCols>(moved(kIsWide ? own_box_ : stage_, kPiece * kConsumers * kBoxUnits),
                 moved(kIsWide ? stage_ : own_box_, kRowBoxes * kBoxUnits), partial,
                 std::make_index_sequence<kCols / 2>());
    scales.get(kPiece, step, left, factors);
    if (kEndsStep) advance();
    if (kEndsStep && goes_on) stages_.await();
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& value : partial) cute::warpgroup_fence_operand(value);
    if (kEndsStep && (goes_on || !keeps_last_stage_)) stages_.release(slot);
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) {
      sums.values[i] = fmaf(factors[i / 2 % 2], partial[i], kBegins ? 0 : sums.values[i]);
    }
  }

  template <int kCols, size_t... kEach>
  __device__ __forceinline__ void issue(uint64_t a, uint64_t b, float (&partial)[kCols / 2],
                                        std::index_sequence<kEach...>) const {
    using cute::float_e4m3_t;
    using cute::GMMA::ScaleOut;
    constexpr int kSliceDepth = 32;
    using Shape = cute::Shape<cute::_64, cute::Int<kCols>, cute::Int<kSliceDepth>>;
    using Atom = decltype(cute::GMMA::ss_op_selector<float_e4m3_t, float_e4m3_t, float, Shape>());
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kStepDepth; k += kSliceDepth) {
      Atom::fma(moved(a, k >> 4), moved(b, k >> 4), partial[kEach]...,
                k == 0 ? ScaleOut::Zero : ScaleOut::One);
    }
    cute::warpgroup_commit_batch();
  }

  const Scales& scales_;
  StageReader stages_;
  bool keeps_last_stage_;
  const int consumer_;
  const uint64_t first_box_;
  uint64_t stage_, own_box_;  // the first box of the current stage, and the consumer's own
};

}  // namespace groupmm::sm90::fp8
