// The mainloop of one consumer warpgroup of the FP8 kernel.
//
// The tensor cores accumulate FP8 with about 14 bits of precision, so they sum only one k-block of
// 128 at a time. That is scaled and promoted to f32 accumulators while the other consumer has the
// tensor cores.
#pragma once

#include <utility>

#include "k_block_scales.cuh"

namespace groupmm::sm90::fp8 {

template <bool kHasBlockScales>
class Mainloop {
 public:
  __device__ Mainloop(const Scales& scales, SharedStorage& shared, int consumer)
      : scales_(scales),
        stages_(shared),
        consumer_(consumer),
        first_box_(smem_descriptor(shared.stages[0].a)) {}

  __device__ void skip(const Tile& tile) {
    stages_.skip(ceil_div(tile.k, kBlockK), [] {});
  }

  __device__ int last_stage() const { return (stages_.index() + kStages - 1) % kStages; }

  __device__ void release_last_stage() { stages_.release(last_stage()); }

  __device__ __forceinline__ void multiply(const Tile& tile, bool keeps_last_stage,
                                           TileAccumulators& acc) {
    keeps_last_stage_ = keeps_last_stage;
    if (tile.k == 0) {
      clear_from<0>(acc[0]);
      clear_from<0>(acc[1]);
    } else if (tile.m > 3 * kBoxSize) {
      run<kCtaN, kCtaN>(tile, acc);
    } else if (tile.m > 2 * kBoxSize) {
      run<kCtaN, kBoxSize>(tile, acc);
    } else if (tile.m > kBoxSize) {
      run<kCtaN, 0>(tile, acc);
    } else {
      run<kBoxSize, 0>(tile, acc);
    }
  }

 private:
  static constexpr int kStageUnits = sizeof(Stage) >> 4, kBoxUnits = kBoxBytes >> 4;

  // The first k-block is peeled, so that nothing has to be zeroed before the tensor cores start.
  template <int kFirstCols, int kSecondCols>
  __device__ __forceinline__ void run(const Tile& tile, TileAccumulators& acc) {
    const int first_row = a_box(0, kFirstCols) * kBoxSize;
    KBlockScales<kHasBlockScales> scales(scales_, tile, first_row,
                                         a_box(1, kSecondCols) * kBoxSize - first_row);
    stage_ = advanced(first_box_, stages_.index() * kStageUnits);
    own_box_ = advanced(stage_, consumer_ * kBoxUnits);
    stages_.wait();
    add_k_block<kFirstCols, kSecondCols, true>(scales, 0, tile.k, acc);
#pragma unroll 1
    for (int k_block = 1, left = tile.k - kBlockK; left > 0; ++k_block, left -= kBlockK) {
      add_k_block<kFirstCols, kSecondCols, false>(scales, k_block, left, acc);
    }
    clear_from<kFirstCols>(acc[0]);
    clear_from<kSecondCols>(acc[1]);
  }

  template <int kFirstCols, int kSecondCols, bool kIsFirst>
  __device__ __forceinline__ void add_k_block(KBlockScales<kHasBlockScales>& scales, int k_block,
                                              int left, TileAccumulators& acc) {
    add_subtile<0, kFirstCols, kIsFirst, kSecondCols == 0>(scales, k_block, left, acc[0]);
    if constexpr (kSecondCols > 0)
      add_subtile<1, kSecondCols, kIsFirst, true>(scales, k_block, left, acc[1]);
  }

  // Zeros that were set before the loop would hold their registers through it.
  template <int kCol>
  __device__ __forceinline__ static void clear_from(SubtileAccumulators& acc) {
#pragma unroll
    for (int i = kCol / 2; i < SubtileAccumulators::kCount; ++i) {
      asm volatile("mov.b32 %0, 0;" : "=f"(acc.values[i]));
    }
  }

  __device__ int a_box(int subtile, int cols) const {
    return subtile * kConsumers + (cols == kCtaN ? consumer_ : 0);
  }

  // The descriptors advance now. Derived from the stage's index, they would delay the next wgmma.
  __device__ void advance() {
    stages_.advance();
    const uint32_t units = stages_.index() > 0 ? kStageUnits : (1 - kStages) * kStageUnits;
    stage_ = advanced(stage_, units);
    own_box_ = advanced(own_box_, units);
  }

  // All that can overlap the wgmma does, including the wait for the next stage.
  template <int kSubtile, int kCols, bool kIsFirst, bool kEndsKBlock>
  __device__ __forceinline__ void add_subtile(KBlockScales<kHasBlockScales>& scales, int k_block,
                                              int left, SubtileAccumulators& acc) {
    const int index = stages_.index();
    const bool has_more = left > kBlockK;
    float partial[kCols / 2], row_scales[2];
    constexpr bool kIsWide = kCols == kCtaN;
    issue<kCols>(advanced(kIsWide ? own_box_ : stage_, kSubtile * kConsumers * kBoxUnits),
                 advanced(kIsWide ? stage_ : own_box_, kRowBoxes * kBoxUnits), partial,
                 std::make_index_sequence<kCols / 2>());
    scales.get(kSubtile, k_block, left, row_scales);
    if (kEndsKBlock) advance();
    if (kEndsKBlock && has_more) stages_.wait();
    cute::warpgroup_wait<0>();
#pragma unroll
    for (float& value : partial) cute::warpgroup_fence_operand(value);
    if (kEndsKBlock && (has_more || !keeps_last_stage_)) stages_.release(index);
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) {
      acc.values[i] = fmaf(row_scales[i / 2 % 2], partial[i], kIsFirst ? 0 : acc.values[i]);
    }
  }

  template <int kCols, size_t... kEach>
  __device__ __forceinline__ void issue(uint64_t a, uint64_t b, float (&partial)[kCols / 2],
                                        std::index_sequence<kEach...>) const {
    using cute::float_e4m3_t;
    using cute::GMMA::ScaleOut;
    constexpr int kMmaK = 32;
    using Shape = cute::Shape<cute::_64, cute::Int<kCols>, cute::Int<kMmaK>>;
    using Atom = decltype(cute::GMMA::ss_op_selector<float_e4m3_t, float_e4m3_t, float, Shape>());
    cute::warpgroup_arrive();
#pragma unroll
    for (int k = 0; k < kBlockK; k += kMmaK) {
      Atom::fma(advanced(a, k >> 4), advanced(b, k >> 4), partial[kEach]...,
                k == 0 ? ScaleOut::Zero : ScaleOut::One);
    }
    cute::warpgroup_commit_batch();
  }

  const Scales& scales_;
  StageConsumer stages_;
  bool keeps_last_stage_;
  const int consumer_;
  const uint64_t first_box_;
  uint64_t stage_, own_box_;  // the first box of the current stage, and the consumer's own
};

}  // namespace groupmm::sm90::fp8
