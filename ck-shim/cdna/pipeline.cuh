// ck_tile's types for one configuration, set up as other libraries do on MI300X.
#pragma once

#include "kernels.cuh"  // first: it configures ck_tile

// These builtins take vectors of `short`. ck_tile passes vectors of `__bf16`, which clang 23 no
// longer converts. Its three modifiers are a literal 0, and no other number is a `nullptr_t`.
#define GROUPMM_ON_BITS(builtin)                                                          \
  [](auto a, auto b, auto c, std::nullptr_t, std::nullptr_t, std::nullptr_t) {            \
    using Bits = short __attribute__((ext_vector_type(4)));                               \
    return builtin(__builtin_bit_cast(Bits, a), __builtin_bit_cast(Bits, b), c, 0, 0, 0); \
  }
#define __builtin_amdgcn_mfma_f32_32x32x8bf16_1k \
  GROUPMM_ON_BITS(__builtin_amdgcn_mfma_f32_32x32x8bf16_1k)
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k \
  GROUPMM_ON_BITS(__builtin_amdgcn_mfma_f32_16x16x16bf16_1k)
#define __builtin_amdgcn_mfma_f32_4x4x4bf16_1k \
  GROUPMM_ON_BITS(__builtin_amdgcn_mfma_f32_4x4x4bf16_1k)
// For gfx90a, its int8 code, which we never run, gives this one an accumulator of integers.
#define __builtin_amdgcn_mfma_f32_32x32x2f32                                              \
  [](float a, float b, auto c, std::nullptr_t, std::nullptr_t, std::nullptr_t) {          \
    using Sums = float __attribute__((ext_vector_type(16)));                              \
    const Sums d =                                                                        \
        __builtin_amdgcn_mfma_f32_32x32x2f32(a, b, __builtin_bit_cast(Sums, c), 0, 0, 0); \
    return __builtin_bit_cast(decltype(c), d);                                            \
  }
// For gfx950, it gives this one vectors of FP8 in place of words.
#define GROUPMM_WORDS(x) __builtin_bit_cast(int __attribute__((ext_vector_type(8))), x)
#define __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(a, b, ...) \
  __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4(GROUPMM_WORDS(a), GROUPMM_WORDS(b), __VA_ARGS__)
#include <ck_tile/ops/gemm.hpp>
#undef __builtin_amdgcn_mfma_scale_f32_32x32x64_f8f6f4
#undef __builtin_amdgcn_mfma_f32_32x32x2f32
#undef __builtin_amdgcn_mfma_f32_32x32x8bf16_1k
#undef __builtin_amdgcn_mfma_f32_16x16x16bf16_1k
#undef __builtin_amdgcn_mfma_f32_4x4x4bf16_1k

#include "../epilogue.cuh"

namespace groupmm::cdna {

namespace ck = ck_tile;
using RowMajor = ck::tensor_layout::gemm::RowMajor;
using ColumnMajor = ck::tensor_layout::gemm::ColumnMajor;

// The K of a wave's MMA k-step, or 0 if this architecture's matrix cores do not take the type.
template <class Input>
constexpr int wave_tile_k() {
  if constexpr (std::is_same_v<Input, native_fp8>) {
#if defined(__gfx950__)
    return 64;  // the FP8 MFMA with a smaller K has half the throughput
#elif defined(__gfx942__)
    return 32;  // two instructions, so that a lane reads 16 bytes of LDS at once
#else
    return 0;
#endif
  } else {
    static_assert(std::is_same_v<Input, bf16> || std::is_same_v<Input, f16>);
    return 16;
  }
}

template <class Config>
struct PipelineTypes {
  using Input = typename Config::Input;
  using Waves = WaveGrid<Config::kBlockM, Config::kBlockN>;
  using Shape = ck::TileGemmShape<ck::sequence<Config::kBlockM, Config::kBlockN, Config::kBlockK>,
                                  ck::sequence<Waves::kWavesM, Waves::kWavesN, 1>,
                                  ck::sequence<kMfmaSize, kMfmaSize, wave_tile_k<Input>()>>;
  // M and N need no padding: loads past them reach only accumulators that are not stored.
  using Traits = ck::PersistentTileGemmUniversalTraits<
      false, false, Config::kIsPadded, false,
      std::conditional_t<Config::kAIsKMajor, RowMajor, ColumnMajor>,
      std::conditional_t<Config::kBIsKMajor, ColumnMajor, RowMajor>, RowMajor>;
  using Problem = ck::UniversalGemmPipelineProblem<Input, Input, float, Shape, Traits,
                                                   ck::GemmPipelineScheduler::Intrawave>;
  // The pipeline needs one, though our tile scheduler orders the tiles.
  using Partitioner = ck::GemmSpatiallyLocalTilePartitioner<Shape, 8, 4>;
  using Pipeline = ck::GemmPipelineAgBgCrCompV3<Problem>;
};

}  // namespace groupmm::cdna
