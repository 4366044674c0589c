// The epilogue of one consumer warpgroup of the FP8 kernel: it scales the columns, adds the bias,
// rounds once, and hands the tile to the storer.
#pragma once

#include "storer.cuh"

namespace groupmm::sm90::fp8 {

class Epilogue {
 public:
  __device__ Epilogue(const Params& params, const Scales& scales, Memory& shared, int consumer)
      : params_(params), scales_(scales), shared_(shared), consumer_(consumer) {}

  template <bool kHasBlocks>
  __device__ __forceinline__ void store(const Tile& tile, int last_slot, TileSums& sums) {
    const bool scales_columns = !kHasBlocks || params_.output.has_alpha_or_bias();
    shared_.handed_back[consumer_].wait(phase_);
    phase_ ^= 1;
#pragma unroll
    for (int index = 0; index < kPieces; ++index) {
      const Piece piece(index, tile.m, consumer_);
      if (piece.cols == 0) break;
      if (scales_columns) scale_columns(piece, sums[index]);
      if (!goes_in_boxes(params_, tile)) {
        store_elements(tile, piece, sums[index]);
        continue;
      }
      // No warp may still be reading the rows whose place this piece takes.
      if (index > 0) cutlass::arch::NamedBarrier::sync(kWarpgroupSize, consumer_);
      if (scales_.output_is_f16) {
        round_into_boxes<f16>(index, piece, last_slot, sums[index]);
      } else {
        round_into_boxes<bf16>(index, piece, last_slot, sums[index]);
      }
    }
    shared_.handed_over[consumer_].arrive();
  }

 private:
  __device__ __forceinline__ void scale_columns(const Piece& piece, PieceSums& sums) const {
    const auto* const pairs = reinterpret_cast<const float4*>(shared_.columns) + Seat().lane % 4;
#pragma unroll
    for (int i = 0; i < kBlockCols / 8; ++i) {
      const float4 pair = pairs[(8 * i < kBoxSize ? piece.col / 2 : 0) + 4 * i];
      float* const values = sums.values + 4 * i;
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        values[2 * r] = fmaf(pair.x, values[2 * r], pair.y);
        values[2 * r + 1] = fmaf(pair.z, values[2 * r + 1], pair.w);
      }
    }
  }

  template <class T>
  __device__ __forceinline__ void round_into_boxes(int index, const Piece& piece, int last_slot,
                                                   const PieceSums& sums) const {
    const auto [lane, warp_row] = Seat();
    const unsigned line = warp_row + lane % kWarpRows;
#pragma unroll
    for (int col = 0; col < kBlockCols; col += 16) {
      if (col == kBoxSize && piece.cols == kBoxSize) break;
      const float* const values = sums.values + col / 2;
      const auto pair = [&](int i) { return downcast_pair<T>(values[2 * i], values[2 * i + 1]); };
      Box& box = outgoing_box(shared_, last_slot, index, consumer_, col / kBoxSize);
      const int byte = col % kBoxSize * sizeof(T) + lane / kWarpRows * 16;
      cute::SM90_U32x4_STSM_N::copy(pair(0), pair(1), pair(2), pair(3),
                                    box.at<cute::uint128_t>(line, byte));
    }
  }

  // For an output that is f32, is added to, or fits no tensor map. A box's sums cross `outgoing`,
  // so that there is one copy of the code that stores, and neighbouring lanes store neighbours.
  __device__ __forceinline__ void store_elements(const Tile& tile, const Piece& piece,
                                                 const PieceSums& sums) const {
    const Seat seat;
    const int lane = seat.lane;
    float* const buffer =
        reinterpret_cast<float*>(shared_.outgoing[consumer_]) + seat.warp_row * kBoxSize;
    const auto staged = [&](int row, int col) -> float& {
      return buffer[row * kBoxSize + (col ^ row % 4 * 8)];
    };
    constexpr int kBoxSums = PieceSums::kCount / 2;
#pragma unroll 1
    for (int box = 0; box * kBoxSize < piece.cols; ++box) {
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kBoxSums; ++i) {
        staged(lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2) =
            box == 0 ? sums.values[i] : sums.values[kBoxSums + i];
      }
      __syncwarp();
      const int top = piece.row + seat.warp_row, left = block_col() + piece.col + box * kBoxSize;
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
  Memory& shared_;
  const int consumer_;
  int phase_ = 0;
};

}  // namespace groupmm::sm90::fp8
