// The epilogue of one consumer warpgroup of the FP8 kernel. It scales the columns, adds the bias,
// downcasts once, and stages the tile for the store warp.
#pragma once

#include "store_warp.cuh"

namespace groupmm::sm90::fp8 {

class Epilogue {
 public:
  __device__ Epilogue(const Params& params, const Scales& scales, Fp8Storage& shared, int consumer)
      : params_(params), scales_(scales), shared_(shared), consumer_(consumer) {}

  template <bool kHasBlockScales, bool kAlwaysStages = false>
  __device__ __forceinline__ void store(const Tile& tile, int last_stage, TileAccumulators& acc) {
    const bool scales_columns = !kHasBlockScales || params_.output.has_alpha_or_bias();
    shared_.staging_empty[consumer_].wait(phase_);
    phase_ ^= 1;
#pragma unroll
    for (int index = 0; index < kSubtiles; ++index) {
      const Subtile subtile(index, tile.m, consumer_);
      if (subtile.cols == 0) break;
      if (scales_columns) scale_columns(subtile, acc[index]);
      if (!kAlwaysStages && !uses_tma_store(params_, tile)) {
        store_elements(tile, subtile, acc[index]);
        continue;
      }
      // No warp may still be reading the rows of A that this sub-tile overwrites.
      if (index > 0) cutlass::arch::NamedBarrier::sync(kWarpgroupSize, consumer_);
      if (scales_.output_is_f16) {
        stage_subtile<f16>(index, subtile, last_stage, acc[index]);
      } else {
        stage_subtile<bf16>(index, subtile, last_stage, acc[index]);
      }
    }
    shared_.staging_full[consumer_].arrive();
  }

 private:
  __device__ __forceinline__ void scale_columns(const Subtile& subtile,
                                                SubtileAccumulators& acc) const {
    const auto* const pairs =
        reinterpret_cast<const float4*>(shared_.columns) + ThreadPosition().lane % 4;
#pragma unroll
    for (int i = 0; i < kCtaN / 8; ++i) {
      const float4 pair = pairs[(8 * i < kBoxSize ? subtile.col / 2 : 0) + 4 * i];
      float* const values = acc.values + 4 * i;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        values[2 * r] = fmaf(pair.x, values[2 * r], pair.y);
        values[2 * r + 1] = fmaf(pair.z, values[2 * r + 1], pair.w);
      }
    }
  }

  template <class T>
  __device__ __forceinline__ void stage_subtile(int index, const Subtile& subtile, int last_stage,
                                                const SubtileAccumulators& acc) const {
    const auto [lane, warp_row] = ThreadPosition();
    const unsigned row = warp_row + lane % kWarpRows;
#pragma unroll
    for (int col = 0; col < kCtaN; col += 16) {
      if (col == kBoxSize && subtile.cols == kBoxSize) break;
      const float* const values = acc.values + col / 2;
      const auto pair = [&](int i) { return downcast_pair<T>(values[2 * i], values[2 * i + 1]); };
      Box& box = staging_box(shared_, last_stage, index, consumer_, col / kBoxSize);
      const int byte = col % kBoxSize * sizeof(T) + lane / kWarpRows * 16;
      cute::SM90_U32x4_STSM_N::copy(pair(0), pair(1), pair(2), pair(3),
                                    box.at<cute::uint128_t>(row, byte));
    }
  }

  // For a D that is f32, is accumulated into, or has no tensor map. The accumulators go through the
  // staging buffer, so that the storing code exists once and its stores are coalesced.
  __device__ __forceinline__ void store_elements(const Tile& tile, const Subtile& subtile,
                                                 const SubtileAccumulators& acc) const {
    const ThreadPosition position;
    const int lane = position.lane;
    float* const buffer =
        reinterpret_cast<float*>(shared_.staging[consumer_]) + position.warp_row * kBoxSize;
    const auto staged = [&](int row, int col) -> float& {
      return buffer[row * kBoxSize + (col ^ row % 4 * 8)];
    };
    constexpr int kBoxAccumulators = SubtileAccumulators::kCount / 2;
#pragma unroll 1
    for (int box = 0; box * kBoxSize < subtile.cols; ++box) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kBoxAccumulators; ++i) {
        staged(lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2) =
            box == 0 ? acc.values[i] : acc.values[kBoxAccumulators + i];
      }
      __syncwarp();
      const int top = subtile.row + position.warp_row,
                left = cta_col() + subtile.col + box * kBoxSize;
      scales_.visit<e4m3>(params_.output, tile, [&](auto d) {
#pragma unroll 2
        for (int i = lane; i < kWarpRows * kBoxSize; i += kWarpSize) {
          const int row = i / kBoxSize, col = i % kBoxSize;
          if (top + row >= tile.m || left + col >= tile.n) continue;
          params_.output.put(d(top + row, left + col), staged(row, col));
        }
      });
    }
  }

  const Params& params_;
  const Scales& scales_;
  Fp8Storage& shared_;
  const int consumer_;
  int phase_ = 0;
};

}  // namespace groupmm::sm90::fp8
