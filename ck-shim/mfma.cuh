// The matrix cores' fastest 16 x 16 MFMA for each type, and loads through buffer descriptors.
#pragma once

#include "fp8.cuh"
#include "warp.cuh"

namespace groupmm {

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

// 16 bytes along K of one row of A or one column of B.
using Fragment = Vector<uint32_t, 4>;

// Tells the compiler that all lanes have the same value, so that it keeps it in scalar registers.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  struct Words {
    uint32_t words[sizeof(T) / sizeof(uint32_t)];
  } all = __builtin_bit_cast(Words, value);
#pragma unroll
  for (uint32_t& word : all.words) word = __builtin_amdgcn_readfirstlane(word);
  return __builtin_bit_cast(T, all);
}

// Lane l supplies fragments of line l % 16 of both `x` and `y`, from quarter l / 16 of K. It gets
// the sums for line l % 16 of `y`, with the four lines of `x` from 4 * (l / 16) on. The order of K
// is free, as long as `x` and `y` share it.
namespace mfma {

constexpr int kSide = 16, kQuarters = kWarpSize / kSide;
using Sums = Vector<float, 4>;

#ifdef __gfx950__
constexpr bool kIsCdna4 = true;
#else
constexpr bool kIsCdna4 = false;
#endif

// The FP8 that the matrix cores read. gfx90a's read none.
using NativeFp8 = std::conditional_t<kIsCdna4, e4m3, e4m3_fnuz>;

// gfx942's matrix cores read OCP's E4M3 as the FNUZ codes of half its values.
template <class Input>
constexpr bool kIsHalved = std::is_same_v<Input, e4m3> && !kIsCdna4;

// `lgkmcnt(0)`, with the other counts at their most.
__device__ __forceinline__ void wait_for_lds() { __builtin_amdgcn_s_waitcnt(0xc07f); }

// How many fragments of each operand a lane needs for the full rate.
template <class Input>
constexpr int kFragments = kIsFp8<Input> && kIsCdna4 ? 2 : 1;

template <class Part>
__device__ __forceinline__ Part half_of(Fragment fragment, int half) {
  return __builtin_bit_cast(Part, half ? fragment.hi : fragment.lo);
}

// Over 64 bytes of K. On gfx950 it has only half the rate for FP8.
template <class Input>
__device__ __forceinline__ Sums add(Fragment x, Fragment y, Sums sums) {
  static_assert(sizeof(Input) == 2 || kIsFp8<Input>);
#ifdef __gfx950__
  if constexpr (sizeof(Input) == 2) {
    const auto xs = __builtin_bit_cast(Vector<Input, 8>, x),
               ys = __builtin_bit_cast(decltype(xs), y);
    if constexpr (std::is_same_v<Input, f16>) {
      return __builtin_amdgcn_mfma_f32_16x16x32_f16(xs, ys, sums, 0, 0, 0);
    } else {
      return __builtin_amdgcn_mfma_f32_16x16x32_bf16(xs, ys, sums, 0, 0, 0);
    }
  }
#endif
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if constexpr (std::is_same_v<Input, f16>) {
      using Part = Vector<f16, 4>;
      sums = __builtin_amdgcn_mfma_f32_16x16x16f16(half_of<Part>(x, half), half_of<Part>(y, half),
                                                   sums, 0, 0, 0);
    } else if constexpr (std::is_same_v<Input, bf16>) {
      using Part = Vector<short, 4>;
      sums = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(half_of<Part>(x, half),
                                                       half_of<Part>(y, half), sums, 0, 0, 0);
    } else {
#if defined(__gfx942__) || defined(__gfx950__)
      static_assert(std::is_same_v<Input, NativeFp8>);
      sums = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(half_of<long>(x, half),
                                                        half_of<long>(y, half), sums, 0, 0, 0);
#else
      __builtin_trap();
#endif
    }
  }
  return sums;
}

// Over 64 bytes of K for each fragment. It has the full rate if `kFragments` divides their count.
template <class Input, int kCount>
__device__ __forceinline__ Sums add(const Fragment (&x)[kCount], const Fragment (&y)[kCount],
                                    Sums sums) {
  constexpr bool kHasPairs = kFragments<Input> == 2 && kCount % 2 == 0;
#pragma unroll
  for (int i = 0; i < kCount; i += 1 + kHasPairs) {
    if constexpr (kHasPairs) {
#ifdef __gfx950__
      static_assert(std::is_same_v<Input, NativeFp8>);
      const auto pair = [&](const Fragment* both) {
        return Vector<int, 8>(
            __builtin_shufflevector(both[i], both[i + 1], 0, 1, 2, 3, 4, 5, 6, 7));
      };
      // With scales of 0, the compiler emits the instruction that takes none.
      sums = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(pair(x), pair(y), sums, 0, 0, 0, 0, 0,
                                                              0);
#endif
    } else {
      sums = add<Input>(x[i], y[i], sums);
    }
  }
  return sums;
}

// Recodes OCP's E4M3 as the FNUZ codes of half its values, which are exact. The bits stay, but for
// -0, which is FNUZ's NaN, and for NaN, which is its largest magnitude.
__device__ __forceinline__ Fragment halved_as_fnuz(Fragment ocp) {
  constexpr uint32_t kSigns = 0x80808080, kOnes = 0x01010101;
  const Fragment sizes = ocp & ~kSigns, nans = (sizes + kOnes) & kSigns;
  const Fragment unless_zero = ocp & ((sizes + ~kSigns) | ~kSigns);
  return (unless_zero ^ (nans - (nans >> 7))) | nans;
}

}  // namespace mfma

using SharedBytes = __attribute__((address_space(3))) char;

// Not every compiler that we support has builtins for these, so they go by LLVM's names.
__device__ Fragment llvm_buffer_load(Vector<uint32_t, 4> descriptor, int offset, int scalar_offset,
                                     int policy) __asm("llvm.amdgcn.raw.buffer.load.v4i32");
__device__ uint32_t llvm_buffer_load_word(Vector<uint32_t, 4> descriptor, int offset,
                                          int scalar_offset,
                                          int policy) __asm("llvm.amdgcn.raw.buffer.load.i32");

// Global memory that lanes reach by 32-bit offsets. Each word at or past its end reads as zero.
class Buffer {
 public:
  // No buffer is longer, so a load at this offset or a greater one gives zeros.
  static constexpr uint32_t kMostBytes = 1u << 31;

  Buffer() = default;

  // The compiler must know both to be `uniform`, or each load becomes a loop over the lanes.
  __device__ __forceinline__ explicit Buffer(const void* base, uint32_t bytes = kMostBytes)
      : descriptor_{uint32_t(uintptr_t(base)), uint32_t(uintptr_t(base) >> 32), bytes, kRaw} {}

  // `common` is uniform. It moves the address, but need not count in the check of the range.
  __device__ __forceinline__ Fragment load(uint32_t offset, uint32_t common = 0) const {
    return llvm_buffer_load(descriptor_, offset, common, 0);
  }

  __device__ __forceinline__ uint32_t load_word(uint32_t offset) const {
    return llvm_buffer_load_word(descriptor_, offset, 0, 0);
  }

  // Only gfx950 has it. Load i puts the lanes' fragments side by side, i KiB after `to`, which is
  // uniform. It also adds i KiB to its offset.
  //
  // The caller waits for them with `vmcnt`. If the compiler knew of them, it would do so before
  // each transposing read of LDS. Nor does it know their hazards, which the `s_nop` covers.
  template <int kCount>
  __device__ __forceinline__ void load_to_lds(const uint32_t (&offsets)[kCount], uint32_t common,
                                              SharedBytes* to) const {
    static_assert(kCount == 2 || kCount == 4);
#ifdef __gfx950__
    asm volatile(
        "s_nop 4\n"
        "buffer_load_dwordx4 %0, %4, %5 offen lds\n"
        "buffer_load_dwordx4 %1, %4, %5 offen offset:1024 lds\n"
        ".if %7 == 4\n"
        "buffer_load_dwordx4 %2, %4, %5 offen offset:2048 lds\n"
        "buffer_load_dwordx4 %3, %4, %5 offen offset:3072 lds\n"
        ".endif" ::"v"(offsets[0]),
        "v"(offsets[1]), "v"(offsets[kCount - 2]), "v"(offsets[kCount - 1]), "s"(descriptor_),
        "s"(common), "{m0}"(to), "n"(kCount)
        : "memory");
#endif
  }

  __device__ __forceinline__ void resize(uint32_t bytes) { descriptor_[2] = bytes; }

 private:
  static constexpr uint32_t kRaw = 0x20000;  // a data format of 32 bits, and no swizzle

  Vector<uint32_t, 4> descriptor_;
};

}  // namespace groupmm
