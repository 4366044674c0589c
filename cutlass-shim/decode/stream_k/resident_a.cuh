// For a few tokens, each CTA quantises all rows of A to FP8 itself, and keeps them in shared
// memory. That hides behind its first loads of B, and saves a launch.
#pragma once

#include "experts/quantize.cuh"
#include "stage.cuh"

namespace groupmm::decode::stream_k {

class ResidentA {
 public:
  // The values of one scale arrive in 16 bits. They are replaced by their FP8 values and the scale.
  static constexpr int kBlockBytes = 2 * GMM_BLOCK, kKBlockBytes = kScales * kBlockBytes;

  __host__ __device__ static int pitch(const Params& params) {
    return params.k_blocks * kKBlockBytes + kVectorBytes;
  }

  __device__ static float scale(const char* k_block, int block) {
    return reinterpret_cast<const float&>(k_block[block * kBlockBytes + GMM_BLOCK]);
  }

  __device__ ResidentA(const Params& params, int rows, char* shared)
      : params_(params), shared_(shared), blocks_(rows * params.k_blocks * kScales) {}

  // The whole CTA calls it, before any other copy. A warp loads the blocks that it will quantise.
  __device__ __forceinline__ void load() const {
#pragma unroll 1
    for (int first = first_block(); first < blocks_; first += params_.warps * kBlocksAtOnce) {
#pragma unroll
      for (int i = 0; i < kBlocksAtOnce; i += kScales) {
        if (first + i >= blocks_) break;
        int k_block;
        const int row = params_.k_blocks.divmod(k_block, unsigned(first + i) / kScales);
        const int k = k_block * kRowBytes + lane() * experts::kVectorCols;
        copy<kVectorBytes>(block_at(first + i, row) + lane() * kVectorBytes,
                           strided_at(params_.a + 2u * k, params_.a_ld_bytes, row), k < params_.k);
      }
    }
    cutlass::arch::cp_async_fence();
  }

  // The whole CTA calls it once those copies have arrived, and then needs a barrier.
  __device__ __forceinline__ void quantize() const {
    __syncwarp();
#pragma unroll 1
    for (int first = first_block(); first < blocks_; first += params_.warps * kBlocksAtOnce) {
      const int own = first + unsigned(lane()) / kLanes, index = min(own, blocks_ - 1);
      char* const block = block_at(index, params_.k_blocks.div(unsigned(index) / kScales));
      params_.token_dtype == GMM_F16 ? quantize<f16>(block, own < blocks_)
                                     : quantize<bf16>(block, own < blocks_);
    }
  }

 private:
  // So few lanes share a block that its scale costs little beside its values.
  static constexpr int kLanes = 4, kBlocksAtOnce = kWarpSize / kLanes;
  static constexpr int kVectors = GMM_BLOCK / experts::kVectorCols / kLanes;

  __device__ static int first_block() { return threadIdx.x / kWarpSize * kBlocksAtOnce; }

  __device__ char* block_at(int index, int row) const {
    return shared_ + index * kBlockBytes + row * kVectorBytes;
  }

  template <class T>
  __device__ __forceinline__ static void quantize(char* block, bool is_there) {
    using namespace experts;
    const unsigned member = unsigned(lane()) % kLanes;
    Floats values[kVectors];
    unsigned largest = 0;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      values[i] = reinterpret_cast<Vector<T>*>(block)[i * kLanes + member].to_floats();
      largest = largest_of(values[i], largest);
    }
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      largest = max(largest, of_lane(lane() ^ distance, largest));
    }
    const Divisor scale(scale_for(largest, e4m3::kLargest));
    __syncwarp();
    if (!is_there) return;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      reinterpret_cast<Vector<uint8_t>*>(block)[i * kLanes + member] =
          quantized<e4m3>(values[i], scale);
    }
    if (member == 0) reinterpret_cast<float&>(block[GMM_BLOCK]) = scale.value;
  }

  const Params& params_;
  char* const shared_;
  const int blocks_;
};

}  // namespace groupmm::decode::stream_k
