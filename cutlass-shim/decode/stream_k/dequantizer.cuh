// Turns a step of a stage's codes into MMA operands in registers. Each is the exact product of its
// code and its scale, rounded once to the type of A.
//
// The checkpoint's layout decides the order of K. Lane `t` of a quad has the 32 values from
// `32 * t` on, and its pair `4 * j + i` is those at `8 * j + i` and `8 * j + i + 4`. `pair_up` puts
// A in the same order.
#pragma once

#include "../../sm80/mainloop.cuh"
#include "quantized_producer.cuh"
#include "upcast.cuh"

namespace groupmm::decode::stream_k {

constexpr int kLaneVectors = kLaneK / 8, kStepPairs = kLaneK / 2;

// For a lane's two columns. MMA k-step `i` takes the pairs `2 * i` and `2 * i + 1`.
using StepOfB = uint32_t[kStepPairs][2];

// Pair `i` of a vector of A.
__device__ __forceinline__ uint32_t pair_up(const uint4& vector, int i) {
  return __byte_perm(i < 2 ? vector.x : vector.y, i < 2 ? vector.z : vector.w,
                     i % 2 ? 0x7632 : 0x5410);
}

// An E8M0 scale from this one on is large. Only those need a second multiplication.
constexpr int kLargeScale = 128;

// Where the codes decide the size of a block, this is the index of the one at `k`.
template <Codes kCodes>
__device__ __forceinline__ unsigned first_scale(unsigned k) {
  return kCodes == Codes::kMxfp4 ? k / kLaneK : kCodes == Codes::kNvfp4 ? k / (kLaneK / 2) : 0;
}

template <class T, Codes kCodes, bool kHasLargeScales = false>
class Dequantizer {
 public:
  static constexpr int kVectors = kCodes == Codes::kFp8 ? 2 : 1;  // of a lane's column, in a step

  // For a lane's two columns, whose values in the first step begin at `k`. The origins include the
  // `first_scale`.
  __device__ __forceinline__ Dequantizer(const Params& params, const BlockOrigins (&origins)[2],
                                         unsigned k)
      : params_(params), k_(k), origins_{origins[0], origins[1]} {}

  // `codes` gives one of this lane's vectors in the step, by its column and its index.
  template <class Read>
  __device__ __forceinline__ void dequantize(int step, Read codes, StepOfB& b) const {
    if constexpr (kCodes == Codes::kFp8) {
      from_fp8(codes, step, b);
    } else {
      const uint4 words[] = {codes(0, 0), codes(1, 0)};
      if constexpr (kCodes == Codes::kMxfp4) from_mxfp4(words, step, b);
      if constexpr (kCodes == Codes::kNvfp4) from_nvfp4(words, step, b);
      if constexpr (kCodes == Codes::kInt4 || kCodes == Codes::kInt4InF32)
        from_int4(words, step, b);
    }
  }

  __device__ __forceinline__ uint32_t exponent(int col, int step) const {
    return scale_bits<uint8_t>(col, 4 * step);
  }

 private:
  template <class Bits>
  __device__ __forceinline__ uint32_t scale_bits(int col, unsigned index) const {
    return in_shared<Bits>(origins_[col].scale + index * sizeof(Bits));
  }

  __device__ __forceinline__ float scale(int col, unsigned block) const {
    const uint32_t address = origins_[col].scale + block * params_.quantized.scales.item_bytes;
    const uint32_t bits = in_shared<uint32_t>(address & ~3u) >> address % 4 * 8;
    // It works out every type's value and picks one, since branches would cost more.
    const gmm_dtype dtype = params_.scales.b_dtype;
    const float values[] = {scale_value(GMM_F32, bits), scale_value(GMM_BF16, bits),
                            scale_value(GMM_F16, bits), scale_value(GMM_E8M0, bits & 0xff)};
    const float of_16_bits = dtype == GMM_BF16 ? values[1] : values[2];
    const float of_others = dtype == GMM_F32 ? values[0] : values[3];
    return params_.quantized.scales.item_bytes == 2 ? of_16_bits : of_others;
  }

  // Calls `spread` with each word, its column and its index, for the word's four pairs.
  template <class Spread>
  __device__ __forceinline__ static void for_each_word(const uint4 (&words)[2], StepOfB& b,
                                                       Spread spread) {
#pragma unroll
    for (int j = 0; j < kLaneVectors; ++j) {
#pragma unroll
      for (int col = 0; col < 2; ++col) {
        uint32_t pairs[4];
        spread((&words[col].x)[j], col, j, pairs);
#pragma unroll
        for (int i = 0; i < 4; ++i) b[4 * j + i][col] = pairs[i];
      }
    }
  }

  // The power of two that has this exponent in f32, twice.
  __device__ __forceinline__ static uint32_t power_of_two(uint32_t exponent) {
    const float value = __uint_as_float(exponent << 23);
    return kIsBf16<T> ? exponent * twice(1 << 7) : downcast_pair<T>(value, value);
  }

  // One multiplication makes up the shortfall and applies a scale of up to 2. The rest of a large
  // one takes another in bf16, and two in f16, after which all but zero has overflowed.
  __device__ __forceinline__ void from_mxfp4(const uint4 (&words)[2], int step, StepOfB& b) const {
    constexpr int kOne = 127, kNan = 255, kMostAtOnce = kIsBf16<T> ? 127 : 15;
    constexpr int kFactors = !kHasLargeScales ? 1 : kIsBf16<T> ? 2 : 3;
    uint32_t factors[2][kFactors];
#pragma unroll
    for (int col = 0; col < 2; ++col) {
      const int all = exponent(col, step);
      int applied = kHasLargeScales ? min(all, kLargeScale) : all;
      factors[col][0] = power_of_two(applied + kE2m1Shortfall<T>);
#pragma unroll
      for (int i = 1; i < kFactors; ++i) {
        const int more = min(all - applied, kMostAtOnce);
        factors[col][i] = all == kNan ? ~0u : power_of_two(kOne + more);
        applied += more;
      }
    }
    for_each_word(words, b, [&](uint32_t word, int col, int, uint32_t (&pairs)[4]) {
      spread_e2m1<T>(word, pairs);
      for (const uint32_t factor : factors[col]) {
        for (uint32_t& pair : pairs) pair = multiply_pair<T>(pair, factor);
      }
    });
  }

  __device__ __forceinline__ void from_nvfp4(const uint4 (&words)[2], int step, StepOfB& b) const {
    const float gain = __uint_as_float((127 + kE2m1Shortfall<T> - kNvfp4Shortfall<T>) << 23);
    const auto of_half = [&](int half) {
      return scale_bits<uint8_t>(0, 8 * step + half) +
             (scale_bits<uint8_t>(1, 8 * step + half) << 8);
    };
    const uint2 scales = as_f16<0>(of_half(0), of_half(1));
    const uint32_t factors[] = {scale_pair<f16, T>(scales.x, gain),
                                scale_pair<f16, T>(scales.y, gain)};
    for_each_word(words, b, [&](uint32_t word, int col, int j, uint32_t (&pairs)[4]) {
      const uint32_t factor = __byte_perm(factors[col], 0, j < 2 ? 0x1010 : 0x3232);
      spread_e2m1<T>(word, pairs);
      for (uint32_t& pair : pairs) pair = multiply_pair<T>(pair, factor);
    });
  }

  // Past K a code is not its zero point, so a scale for all of K must not count there.
  __device__ __forceinline__ void from_int4(const uint4 (&words)[2], int step, StepOfB& b) const {
    const unsigned k = k_ + step * kStepK, block = params_.quantized.block_of(k);
    const BlockTable& table = params_.quantized.zero_points;
    const uint32_t mask = table.item_bytes > 0 ? 15 : 0, otherwise = mask ? 0 : twice(8);
    uint32_t zero_points[2], factors[2];
#pragma unroll
    for (int col = 0; col < 2; ++col) {
      const BlockOrigins& origins = origins_[col];
      const uint32_t word = in_shared<uint32_t>(origins.zero_point + block * table.item_bytes);
      zero_points[col] = twice(word >> origins.zero_point_shift & mask) + otherwise;
      factors[col] = kCodes == Codes::kInt4 ? twice(scale_bits<uint16_t>(col, block))
                                            : __float_as_uint(scale(col, block));
      factors[col] &= k < params_.k ? ~0u : 0;
    }
    for_each_word(words, b, [&](uint32_t word, int col, int, uint32_t (&pairs)[4]) {
      spread_u4<T>(word, zero_points[col], pairs);
      for (uint32_t& pair : pairs) {
        pair = kCodes == Codes::kInt4 ? multiply_pair<T>(pair, factors[col])
                                      : scale_pair<T, T>(pair, __uint_as_float(factors[col]));
      }
    });
  }

  template <class Read>
  __device__ __forceinline__ void from_fp8(Read codes, int step, StepOfB& b) const {
    const unsigned block = params_.quantized.block_of(k_ + step * kStepK);
    const float factors[] = {scale(0, block), scale(1, block)};
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      const int half = i / 2, col = i % 2;
      const uint4 words = codes(col, half);
      const uint2 pairs[] = {as_f16<0>(words.x, words.y), as_f16<2>(words.x, words.y),
                             as_f16<0>(words.z, words.w), as_f16<2>(words.z, words.w)};
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        b[8 * half + j][col] =
            scale_pair<f16, T>(j % 2 ? pairs[j / 2].y : pairs[j / 2].x, factors[col]);
      }
    }
  }

  const Params& params_;
  const uint32_t k_;
  const BlockOrigins origins_[2];
};

// Whether any of a stage's E8M0 scales is large, or any of the bytes around them.
__device__ __forceinline__ bool has_large_scales(unsigned own, uint32_t tables) {
  const uint4 all = in_shared<uint4>(tables + kOriginsBytes + own % kWarpSize * kVectorBytes);
  return __any_sync(kAllLanes, (all.x | all.y | all.z | all.w) & kLargeScale * 0x01010101u);
}

// The whole warp calls it, once each lane's own copies to the stage have arrived. It calls
// `multiply` with each step of B that lies within K, and the step's index. `own` is the lane's.
template <class T, Codes kCodes, class Multiply>
__device__ __forceinline__ void dequantize_stage(const Params& params, CodesTag<kCodes> codes,
                                                 unsigned own, uint32_t stage, int k_block,
                                                 Multiply multiply) {
  const int stage_k = specialized(params.quantized, codes).stage_k, first_k = k_block * stage_k;
  const int k = min(stage_k, params.k - first_k);
  const auto run = [&](const auto& dequantizer) {
    constexpr int kVectors = Dequantizer<T, kCodes>::kVectors;
    const uint32_t first = stage + place_of_codes(own / 4 % 8, own % 4 * kVectors);
#pragma unroll 1
    for (int step = 0; step * kStepK < k; ++step) {
      const auto read = [&](int col, int vector) {
        const uint32_t place = first ^ (4 * kVectors * step + vector) * kVectorBytes;
        return in_shared<uint4>(place + col * 8 * kRowBytes);
      };
      StepOfB b;
      dequantizer.dequantize(step, read, b);
      multiply(b, step);
    }
  };
  __syncwarp();
  const BlockOrigins* const all = &in_shared<BlockOrigins>(stage + kTables);
  const unsigned own_k = first_k + own % 4 * kLaneK;
  BlockOrigins origins[] = {all[own / 4 % 8], all[own / 4 % 8 + 8]};
  for (BlockOrigins& origin : origins) origin.scale += first_scale<kCodes>(own_k);
  if (kCodes == Codes::kMxfp4 && __builtin_expect(has_large_scales(own, stage + kTables), 0)) {
    run(Dequantizer<T, kCodes, true>(params, origins, own_k));
  } else {
    run(Dequantizer<T, kCodes>(params, origins, own_k));
  }
  __syncwarp();
}

// One MMA k-step of 8 rows, of which this lane has these two pairs.
template <class T>
__device__ __forceinline__ void mma_step(const StepOfB& b, int k_step, uint32_t first,
                                         uint32_t second, float (&d)[2][2]) {
  sm80::Mma<T>::fma(d[0][0], d[0][1], d[1][0], d[1][1], b[2 * k_step][0], b[2 * k_step][1],
                    b[2 * k_step + 1][0], b[2 * k_step + 1][1], first, second, d[0][0], d[0][1],
                    d[1][0], d[1][1]);
}

// A stream-K warp's MMAs on one stage, which has up to 8 rows of A as they lie in memory.
template <class Config>
class DequantizingMma {
  using Input = typename Config::Input;
  static_assert(Config::kMmasM == 1 && Config::kMmasN == 1);

 public:
  __device__ DequantizingMma(const Params& params, const char* /*resident_a*/) : params_(params) {}

  __device__ __forceinline__ void enter_m_tile(const typename Config::Scheduler&,
                                               const MTile& tile) {
    const unsigned row = min(lane() / 4, tile.rows - 1);
    own_a_ = Stage<Config>::a_offset(params_) + row * Stage<Config>::a_row_bytes(params_) +
             place_in_row_of_a(row, unsigned(lane()) % 4 * kLaneVectors);
  }

  template <class Tag>
  __device__ __forceinline__ void multiply(char* stage, int k_block, Accumulators<Config>& acc,
                                           Tag codes) const {
    const uint32_t address = __cvta_generic_to_shared(stage);
    // Two chains of MMAs wait half as long as one.
    Accumulators<Config> odd{};
    dequantize_stage<Input>(
        params_, codes, lane(), address, k_block, [&](const StepOfB& b, int step) {
          const uint32_t own = address + own_a_ + step * kStepK * sizeof(Input);
#pragma unroll
          for (int j = 0; j < kLaneVectors; ++j) {
            const uint4 a = in_shared<uint4>(own ^ j * kVectorBytes);
            mma_step<Input>(b, 2 * j, pair_up(a, 0), pair_up(a, 1), acc.values[0][0]);
            mma_step<Input>(b, 2 * j + 1, pair_up(a, 2), pair_up(a, 3), odd.values[0][0]);
          }
        });
#pragma unroll
    for (int i = 0; i < odd.kCount; ++i) acc[i] += odd[i];
  }

 private:
  const Params& params_;
  unsigned own_a_ = 0;
};

}  // namespace groupmm::decode::stream_k
