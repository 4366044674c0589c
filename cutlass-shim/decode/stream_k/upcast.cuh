// Exact conversions of narrow codes to pairs of 16-bit values, and arithmetic on such pairs.
#pragma once

#include "numbers.cuh"

namespace groupmm::decode::stream_k {

// Four E4M3 values. Before sm89 the pairs are the even and the odd ones.
__device__ __forceinline__ uint2 as_f16(uint32_t four) {
  uint2 pairs;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;\n"
      "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(four));
#else
  // The fields move into those of an f16 that is 2^8 times smaller. Only NaN's carry a bit when
  // one is added, and that bit fills the exponent.
  const auto upcast = [](uint32_t high_bytes) {
    const uint32_t fields = high_bytes >> 1 & 0x3f803f80;
    uint32_t pair = high_bytes & 0x80008000 | fields | (fields + 0x00800080) & 0x40004000;
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00));
    return pair;
  };
  pairs = {upcast(four << 8), upcast(four)};
#endif
  return pairs;
}

// The same for the bytes `kFirst` and `kFirst + 1` of two words. A pair has one of each word's.
template <int kFirst>
__device__ __forceinline__ uint2 as_f16(uint32_t low, uint32_t high) {
#if __CUDA_ARCH__ >= 890
  return as_f16(__byte_perm(low, high, 0x5140 + 0x1111 * kFirst));
#else
  return as_f16(__byte_perm(low, high, 0x5410 + 0x1111 * kFirst));
#endif
}

template <class T>
constexpr bool kIsBf16 = std::is_same_v<T, bf16>;

__host__ __device__ constexpr uint32_t twice(uint32_t bits) { return bits * 0x10001; }

template <class T>
constexpr uint32_t kOnes = twice(kIsBf16<T> ? 0x3f80 : 0x3c00);

// Subnormals are kept. sm80 has no other arithmetic in bf16.
template <class T>
__device__ __forceinline__ uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (kIsBf16<T>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

template <class T>
__device__ __forceinline__ uint32_t multiply_pair(uint32_t a, uint32_t b) {
  return fma_pair<T>(a, b, twice(0x8000));
}

// Multiplies in f32, for a factor that `To` cannot hold.
template <class From, class To>
__device__ __forceinline__ uint32_t scale_pair(uint32_t pair, float factor) {
  float2 values;
  if constexpr (kIsBf16<From>) {
    values = {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  } else {
    values = __half22float2(reinterpret_cast<const __half2&>(pair));
  }
  return downcast_pair<To>(values.x * factor, values.y * factor);
}

// One instruction, which the compiler would make two of if it saw both constants.
template <unsigned kTruthTable>
__device__ __forceinline__ uint32_t bitwise(uint32_t a, uint32_t b, uint32_t c) {
  asm("lop3.b32 %0, %0, %1, %2, %3;" : "+r"(a) : "r"(b), "r"(c), "n"(kTruthTable));
  return a;
}

// The next two give the nibbles `i` and `i + 4` of a word as pair `i`.

// An E2M1 code's bits become the sign and those around the end of the exponent. That is its value
// over 2^kE2m1Shortfall, with 0.5 as a subnormal.
template <class T>
constexpr int kE2m1Shortfall = kIsBf16<T> ? 126 : 14;

// NVFP4's largest scales have no room to make up all of that, so its sums lack this power of two.
template <class T>
constexpr int kNvfp4Shortfall = kIsBf16<T> ? 8 : 7;

// What turns those sums into the result.
template <class T>
__device__ float nvfp4_factor(float global_scale) {
  return global_scale * (1 << kNvfp4Shortfall<T>);
}

template <class T>
__device__ __forceinline__ void spread_e2m1(uint32_t word, uint32_t (&pairs)[4]) {
  // Two codes move together, if neither's sign then lands on the other's magnitude.
  constexpr int kPlace = kIsBf16<T> ? 6 : 9, kApart = kIsBf16<T> ? 1 : 2;
  constexpr uint32_t kMagnitude = twice(7 << kPlace), kMask = kMagnitude | twice(0x8000);
#pragma unroll
  for (const int top : {3 - 2 / kApart, 3}) {
    const int by = kPlace - 4 * top;
    const uint32_t both = bitwise<0xe4>(by > 0 ? word << by : word >> -by, word << (12 - 4 * top),
                                        kMagnitude | kMagnitude >> 4 * kApart);
    pairs[top] = both & kMask;
    pairs[top - kApart] = both << 4 * kApart & kMask;
  }
}

// A U4 code becomes the low bits of this number, whose last place is 1.
template <class T>
constexpr uint32_t kU4Base = twice(kIsBf16<T> ? 0x4300 : 0x6400);

// `zero_point` is in both halves.
template <class T>
__device__ __forceinline__ void spread_u4(uint32_t word, uint32_t zero_point,
                                          uint32_t (&pairs)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs[i] = fma_pair<T>(bitwise<0xea>(word >> 4 * i, twice(15), kU4Base<T>), kOnes<T>,
                           zero_point + (kU4Base<T> | twice(0x8000)));
  }
}

}  // namespace groupmm::decode::stream_k
