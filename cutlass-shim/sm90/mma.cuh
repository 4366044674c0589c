// The MMA loop of one consumer warpgroup: 64 columns by the tile's rows, over the whole depth.
// Whatever the tile's height, an element's terms are added in the same order.
#pragma once

#include <utility>

#include "pipeline.cuh"

namespace groupmm::sm90 {

// wgmma's layout: `values[4 * i + 2 * c + r]` is row `8 * i + 2 * (lane % 4) + r` and column
// `16 * warp + lane / 4 + 8 * c`.
struct Sums {
  static constexpr int kCount = kBoxSize * kMaxRows / kWarpgroupSize;
  float values[kCount];
};

// A wgmma descriptor for consecutive boxes, of either major.
__device__ inline uint64_t describe(const Box* boxes) {
  cute::GmmaDescriptor descriptor;
  descriptor.bitfield.start_address_ = cute::cast_smem_ptr_to_uint(boxes) >> 4;
  descriptor.bitfield.leading_byte_offset_ = kBoxBytes >> 4;
  descriptor.bitfield.stride_byte_offset_ = 8 * kLineBytes >> 4;
  descriptor.bitfield.layout_type_ = uint8_t(cute::GMMA::LayoutType::B128);
  return descriptor;
}

template <class Input, Major kMajorA, Major kMajorB>
class MmaLoop {
 public:
  __device__ MmaLoop(Shared& shared, int consumer)
      : shared_(shared),
        a_(describe(shared.stages[0].a)),
        b_(describe(&shared.stages[0].b[consumer])) {}

  __device__ __forceinline__ void multiply(const Tile& tile, Sums& sums) {
    if (tile.depth == 0) return;
    choose_height<kHeightStep, kMaxRows>(uniform(tile.rows), uniform(tile.depth), sums);
  }

  // Keeps step with the loader through a tile in which this warpgroup has no column.
  __device__ void skip(const Tile& tile) {
    for (int k = 0; k < tile.depth; k += kBoxSize, ring_.advance()) {
      shared_.full[ring_.slot].wait(ring_.phase);
      __syncwarp();
      release(ring_.slot);
    }
  }

 private:
  // Every height is its own loop. Rows along the unit stride come in whole boxes.
  static constexpr int kHeightStep = kMajorA == Major::K ? 16 : kBoxSize;

  template <int kLow, int kHigh>
  __device__ __forceinline__ void choose_height(int rows, int depth, Sums& sums) {
    constexpr int kMiddle = (kLow + kHigh) / 2 / kHeightStep * kHeightStep;
    if constexpr (kLow == kHigh) {
      run<kLow>(depth, sums, std::make_index_sequence<kLow / 2>());
    } else if (rows > kMiddle) {
      choose_height<kMiddle + kHeightStep, kHigh>(rows, depth, sums);
    } else {
      choose_height<kLow, kMiddle>(rows, depth, sums);
    }
  }

  template <int kHeight, size_t... kLive>
  __device__ __forceinline__ void run(int depth, Sums& sums, std::index_sequence<kLive...>) {
    using Shape = cute::Shape<cute::_64, cute::Int<kHeight>, cute::Int<kMmaDepth>>;
    using Atom =
        decltype(cute::GMMA::ss_op_selector<Input, Input, float, Shape, kMajorB, kMajorA>());
    const auto fence = [&] { (cute::warpgroup_fence_operand(sums.values[kLive]), ...); };
    const auto issue = [&](int slice) {
      Atom::fma(b_ + offset<kMajorB>(slice), a_ + offset<kMajorA>(slice), sums.values[kLive]...);
    };

    // A stage is released one step late, so that the tensor cores always have work queued.
    int held = -1;
    const auto finish_step = [&] {
      cute::warpgroup_wait<1>();
      if (held >= 0) release(held);
      held = ring_.slot;
      ring_.advance();
    };

    fence();
    int left = depth;
#pragma unroll 1
    for (; left > kBoxSize - kMmaDepth; left -= kBoxSize) {
      shared_.full[ring_.slot].wait(ring_.phase);
      cute::warpgroup_arrive();
#pragma unroll
      for (int slice = 0; slice < kBoxSize / kMmaDepth; ++slice) issue(slice);
      cute::warpgroup_commit_batch();
      finish_step();
    }
    // A short last step multiplies only the slices that it has. It is a loop of its own because
    // a branch inside a batch makes ptxas serialise every wgmma.
    if (left > 0) {
      shared_.full[ring_.slot].wait(ring_.phase);
#pragma unroll 1
      for (int slice = 0; slice * kMmaDepth < left; ++slice) {
        cute::warpgroup_arrive();
        issue(slice);
        cute::warpgroup_commit_batch();
      }
      finish_step();
    }
    cute::warpgroup_wait<0>();
    fence();
    release(held);
  }

  // From the first stage's descriptor to one MMA's slice of the current stage.
  template <Major kMajor>
  __device__ uint32_t offset(int slice) const {
    constexpr int kSliceBytes = kMmaDepth * (kMajor == Major::K ? sizeof(Input) : kLineBytes);
    return ring_.slot * (sizeof(Stage) >> 4) + slice * (kSliceBytes >> 4);
  }

  // Both blocks' loaders write to this stage, so both are told.
  __device__ void release(int slot) { shared_.empty[slot].arrive(lane(), lane() < kClusterSize); }

  Shared& shared_;
  const uint64_t a_, b_;
  StageRing ring_;
};

}  // namespace groupmm::sm90
