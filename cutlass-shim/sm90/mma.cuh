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

// Alpha, and the bias of this thread's two columns.
struct Affine {
  float scale, bias[2];

  __device__ float operator()(float sum, int index) const {
    return fmaf(scale, sum, bias[index / 2 % 2]);
  }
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

  // Gives the tile's values before rounding. The epilogue's `advance` is called in each step but
  // the last, while the tensor cores are busy, and its `affine` turns a sum into a value.
  template <class Epilogue>
  __device__ __forceinline__ void multiply(const Tile& tile, Epilogue& epilogue, Sums& sums) {
    const int depth = uniform(tile.depth);
    if (depth > 0) {
      choose_height<kHeightStep, kMaxRows>(uniform(tile.rows), depth, epilogue, sums);
      return;
    }
    const Affine affine = epilogue.affine();
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) sums.values[i] = affine(0, i);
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
  static constexpr int kHeightStep = kMajorA == Major::K ? kRowStep : kBoxSize;

  template <int kLow, int kHigh, class Epilogue>
  __device__ __forceinline__ void choose_height(int rows, int depth, Epilogue& epilogue,
                                                Sums& sums) {
    constexpr int kMiddle = (kLow + kHigh) / 2 / kHeightStep * kHeightStep;
    if constexpr (kLow == kHigh) {
      run<kLow>(depth, epilogue, sums, std::make_index_sequence<kLow / 2>());
    } else if (rows > kMiddle) {
      choose_height<kMiddle + kHeightStep, kHigh>(rows, depth, epilogue, sums);
    } else {
      choose_height<kLow, kMiddle>(rows, depth, epilogue, sums);
    }
  }

  // A step begins with one slice, which keeps the tensor cores busy while the step before it
  // finishes and gives its stage back.
  template <int kHeight, class Epilogue, size_t... kLive>
  __device__ __forceinline__ void run(int depth, Epilogue& epilogue, Sums& sums,
                                      std::index_sequence<kLive...>) {
    using Shape = cute::Shape<cute::_64, cute::Int<kHeight>, cute::Int<kMmaDepth>>;
    using Atom =
        decltype(cute::GMMA::ss_op_selector<Input, Input, float, Shape, kMajorB, kMajorA>());
    using cute::GMMA::ScaleOut;
    // If heights shared these, ptxas would at times copy one in flight, and serialise every wgmma.
    float values[kHeight / 2];
    const auto issue = [&](int slice, int count, ScaleOut old_sums) {
      cute::warpgroup_arrive();
#pragma unroll
      for (int i = 0; i < count; ++i, ++slice) {
        Atom::fma(b_ + offset<kMajorB>(slice), a_ + offset<kMajorA>(slice), values[kLive]...,
                  old_sums);
      }
      cute::warpgroup_commit_batch();
    };

    shared_.full[ring_.slot].wait(ring_.phase);
    issue(0, 1, ScaleOut::Zero);
    int left = depth;
#pragma unroll 1
    for (; left > kBoxSize; left -= kBoxSize) {
      issue(1, kBoxSize / kMmaDepth - 1, ScaleOut::One);
      epilogue.advance();
      const int finished = ring_.slot;
      ring_.advance();
      shared_.full[ring_.slot].wait(ring_.phase);
      issue(0, 1, ScaleOut::One);
      cute::warpgroup_wait<1>();
      release(finished);
    }
    // The last step multiplies only the slices that it has. Each is a batch of its own, because a
    // branch inside a batch makes ptxas serialise every wgmma.
#pragma unroll 1
    for (int slice = 1; slice * kMmaDepth < left; ++slice) issue(slice, 1, ScaleOut::One);
    cute::warpgroup_wait<0>();
#pragma unroll
    for (int i = 0; i < kHeight / 2; ++i) cute::warpgroup_fence_operand(values[i]);
    release(ring_.slot);
    ring_.advance();

    const Affine affine = epilogue.affine();
#pragma unroll
    for (int i = 0; i < kHeight / 2; ++i) sums.values[i] = affine(values[i], i);
    // Left undefined, the rest would stay live through every loop.
#pragma unroll
    for (int i = kHeight / 2; i < Sums::kCount; ++i) sums.values[i] = 0;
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
