// Turns codes into the fragments of an MFMA. Each weight has the bits that widening gives it: its
// product with its scale in f32, rounded to `T`. A fragment keeps the order of its codes.
#pragma once

#include "../mfma.cuh"
#include "scales.cuh"

namespace groupmm::decode {

using Pair = Vector<float, 2>;

// A NaN that rounding cannot carry out of, as `round_pair` needs. Products keep it, or make one
// like it.
__device__ __forceinline__ float with_usual_nan(float scale) {
  return scale == scale ? scale : __builtin_nanf("");
}

// The upper halves of both.
__device__ __forceinline__ uint32_t truncate_pair(Vector<uint32_t, 2> bits) {
  return __builtin_amdgcn_perm(bits.y, bits.x, 0x07060302);
}

// Before gfx950 no instruction rounds to bf16, and the test for NaN would double the work.
template <class T, bool kIsExactInBf16 = false>
__device__ __forceinline__ uint32_t round_pair(Pair values) {
  if constexpr (std::is_same_v<T, bf16> && !mfma::kIsCdna4) {
    const auto bits = __builtin_bit_cast(Vector<uint32_t, 2>, values);
    return truncate_pair(kIsExactInBf16 ? bits : bits + (bits >> 16 & 1) + 0x7fff);
  } else {
    return __builtin_bit_cast(uint32_t, __builtin_convertvector(values, Vector<T, 2>));
  }
}

// Calls `make` with each index of a fragment's words, as a constant.
template <class Make>
__device__ __forceinline__ Fragment fragment_of(Make make) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return Fragment{make(std::integral_constant<int, kIndex>())...};
  }(std::make_integer_sequence<int, 4>());
}

#ifdef __gfx950__

// Eight E2M1 codes at a time, under one scale. A power of two is part of the conversion.
template <class T, bool kIsPowerOfTwo>
class E2m1 {
 public:
  // The conversion reads only the scale's exponent, and the ISA does not say what 255 gives.
  __device__ __forceinline__ explicit E2m1(float scale)
      : scale_(scale), nan_(scale == scale ? 0 : 0x7fff) {}

  __device__ __forceinline__ Fragment operator()(uint32_t codes) const {
    return fragment_of([&](auto byte) {
      if constexpr (!kIsPowerOfTwo) {
        return round_pair<T>(__builtin_amdgcn_cvt_scalef32_pk_f32_fp4(codes, 1, byte) * scale_);
      } else if constexpr (std::is_same_v<T, f16>) {
        return marked(__builtin_amdgcn_cvt_scalef32_pk_f16_fp4(codes, scale_, byte), byte);
      } else {
        return marked(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(codes, scale_, byte), byte);
      }
    });
  }

 private:
  // One NaN reaches the sums as well as all would.
  __device__ __forceinline__ uint32_t marked(Vector<T, 2> pair, int byte) const {
    return __builtin_bit_cast(uint32_t, pair) | (byte == 0 ? nan_ : 0);
  }

  float scale_;
  uint32_t nan_;
};

#else

// Eight E2M1 codes at a time, under one scale. The eight magnitudes are scaled and rounded once,
// and each code then picks the two bytes of its own.
template <class T, bool kIsPowerOfTwo>
class E2m1 {
 public:
  __device__ __forceinline__ explicit E2m1(float scale) {
    const Pair magnitudes[] = {{0, 0.5f}, {1, 1.5f}, {2, 3}, {4, 6}};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t first = round_pair<T, kIsPowerOfTwo>(magnitudes[2 * i] * scale);
      const uint32_t second = round_pair<T, kIsPowerOfTwo>(magnitudes[2 * i + 1] * scale);
      lows_[i] = __builtin_amdgcn_perm(second, first, 0x06040200);
      highs_[i] = __builtin_amdgcn_perm(second, first, 0x07050301);
    }
  }

  __device__ __forceinline__ Fragment operator()(uint32_t codes) const {
    return fragment_of([&](int i) {
      const uint32_t four = interleave(codes, codes >> 4, i / 2), picks = four & 0x07070707;
      const uint32_t signs = four << 4 & 0x80808080;
      return interleave(__builtin_amdgcn_perm(lows_[1], lows_[0], picks),
                        __builtin_amdgcn_perm(highs_[1], highs_[0], picks) ^ signs, i % 2);
    });
  }

 private:
  // The bytes of one half of each, in turn.
  __device__ __forceinline__ static uint32_t interleave(uint32_t even, uint32_t odd, int half) {
    return __builtin_amdgcn_perm(odd, even, half ? 0x07030602 : 0x05010400);
  }

  uint32_t lows_[2], highs_[2];
};

#endif

// Eight codes.
template <class T>
__device__ __forceinline__ Fragment from_u4(uint32_t codes, float zero_point, float scale) {
  uint32_t even = codes & 0x0f0f0f0f, odd = codes >> 4 & 0x0f0f0f0f;
  // One instruction converts a byte, but the compiler would go back to masking each code.
  asm("" : "+v"(even), "+v"(odd));
  return fragment_of([&](int byte) {
    const Pair values{float(even >> 8 * byte & 0xff), float(odd >> 8 * byte & 0xff)};
    return round_pair<T>((values - zero_point) * scale);
  });
}

// The values of two of a word's codes.
template <class Element, bool kIsHigh>
__device__ __forceinline__ Pair fp8_pair(uint32_t codes) {
#if defined(__gfx942__) || defined(__gfx950__)
  if constexpr (std::is_same_v<Element, mfma::NativeFp8>) {
    return __builtin_amdgcn_cvt_pk_f32_fp8(codes, kIsHigh);
  } else if constexpr (std::is_same_v<Element, e4m3>) {
    return 2 * fp8_pair<e4m3_fnuz, kIsHigh>(mfma::halved_as_fnuz(Fragment(codes)).x);
  }
#endif
  const auto value = [&](int byte) {
    return float(__builtin_bit_cast(Element, uint8_t(codes >> 8 * (2 * kIsHigh + byte))));
  };
  return {value(0), value(1)};
}

// Eight codes.
template <class T, class Element>
__device__ __forceinline__ Fragment from_fp8(Vector<uint32_t, 2> codes, float scale) {
  return fragment_of(
      [&](auto i) { return round_pair<T>(fp8_pair<Element, i % 2 == 1>(codes[i / 2]) * scale); });
}

}  // namespace groupmm::decode
