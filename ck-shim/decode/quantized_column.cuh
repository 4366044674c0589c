// A lane's column of quantised weights. Its codes, scales and zero points are read as checkpoints
// store them, contiguous along K.
#pragma once

#include "dequantize.cuh"
#include "operands.cuh"

namespace groupmm::decode {

template <Codes kCodes>
using CodesTag = std::integral_constant<Codes, kCodes>;

struct __attribute__((packed)) UnalignedHalf {
  uint16_t bits;
};

template <class Config>
class QuantizedColumn {
  using Input = typename Config::Input;

 public:
  struct Loaded {
    Fragment codes[2];  // 4-bit codes fill only the first
    LoadedScale scale;  // NVFP4's two lie in its `half`
    uint32_t zero_points;
  };

  // Calls `use` with a tag for the codes. Each kind has a mainloop of its own, in the one kernel.
  template <class Use>
  __device__ __forceinline__ static void with_codes(const Params& params, Use use) {
    if (params.codes == Codes::kMxfp4) return use(CodesTag<Codes::kMxfp4>());
    if (params.codes == Codes::kNvfp4) return use(CodesTag<Codes::kNvfp4>());
    if (params.codes == Codes::kInt4) return use(CodesTag<Codes::kInt4>());
    if (params.codes == Codes::kE4m3) return use(CodesTag<Codes::kE4m3>());
    use(CodesTag<Codes::kE4m3Fnuz>());
  }

  QuantizedColumn() = default;
  __device__ __forceinline__ QuantizedColumn(const Params& params, int group, int col)
      : codes_(address_in<char>(params.b, group, col)),
        scales_(params.scales.b_address(group, 0, params.scales.n_block_of(col))),
        zero_points_(address_in<uint32_t>(params.zero_points, group, col / 8)),
        zero_point_shift_(col % 8 * 4),
        has_zero_points_(params.zero_points.first.data),
        global_scale_(*or_zeros<float>(address_in<float>(params.global_scales, group, col),
                                       params.codes == Codes::kNvfp4)),
        blocks_(params.blocks),
        scale_dtype_(params.scales.b_dtype) {}

  // Past K the scale is zero, so no code there can count.
  template <Codes kCodes>
  __device__ __forceinline__ Loaded load(CodesTag<kCodes>, Thread thread, int k, int end) const {
    constexpr bool kHasBytes = kCodes == Codes::kE4m3 || kCodes == Codes::kE4m3Fnuz;
    const unsigned own = k + thread.quarter() * kLaneK;
    const bool is_there = own < end;
    const auto codes = or_zeros<Fragment>(codes_ + (kHasBytes ? own : own / 2), is_there);
    Loaded loaded{{codes[0], kHasBytes ? codes[1] : Fragment{}}};
    if constexpr (kCodes == Codes::kMxfp4) {
      loaded.scale.byte = *or_zeros<uint8_t>(scales_ + own / kLaneK, is_there);
    } else if constexpr (kCodes == Codes::kNvfp4) {
      loaded.scale.half = or_zeros<UnalignedHalf>(scales_ + own / (kLaneK / 2), is_there)->bits;
    } else {
      const unsigned block = blocks_.block_of(own);
      loaded.scale =
          LoadedScale::at(scale_dtype_, scales_ + block * scale_bytes(scale_dtype_), is_there);
      if constexpr (kCodes == Codes::kInt4) {
        loaded.zero_points = *or_zeros<uint32_t>(zero_points_ + block, is_there & has_zero_points_);
      }
    }
    return loaded;
  }

  template <Codes kCodes>
  __device__ __forceinline__ Slice<Config> slice(CodesTag<kCodes>, const Loaded& loaded) const {
    const Fragment codes = loaded.codes[0], more = loaded.codes[1];
    if constexpr (kCodes == Codes::kMxfp4) {
      const E2m1<Input, true> convert(scale_value(GMM_E8M0, loaded.scale.byte));
      return {{convert(codes.x), convert(codes.y), convert(codes.z), convert(codes.w)}};
    } else if constexpr (kCodes == Codes::kNvfp4) {
      const Pair scales = fp8_pair<e4m3, false>(loaded.scale.half) * global_scale_;
      const E2m1<Input, false> low(with_usual_nan(scales.x)), high(with_usual_nan(scales.y));
      return {{low(codes.x), low(codes.y), high(codes.z), high(codes.w)}};
    } else if constexpr (kCodes == Codes::kInt4) {
      const float scale = with_usual_nan(loaded.scale.value(scale_dtype_));
      const float zero_point = has_zero_points_ ? loaded.zero_points >> zero_point_shift_ & 0xf : 8;
      const auto convert = [&](uint32_t word) { return from_u4<Input>(word, zero_point, scale); };
      return {{convert(codes.x), convert(codes.y), convert(codes.z), convert(codes.w)}};
    } else {
      const float scale = with_usual_nan(loaded.scale.value(scale_dtype_));
      const auto convert = [&](Vector<uint32_t, 2> words) {
        return from_fp8<Input, E4m3<kCodes == Codes::kE4m3Fnuz>>(words, scale);
      };
      return {{convert(codes.lo), convert(codes.hi), convert(more.lo), convert(more.hi)}};
    }
  }

 private:
  const char *codes_, *scales_;
  const uint32_t* zero_points_;
  unsigned zero_point_shift_;
  bool has_zero_points_;
  float global_scale_;
  BlockDivisor blocks_;
  gmm_dtype scale_dtype_;
};

template <class Config>
using Column =
    std::conditional_t<Config::kIsQuantized, QuantizedColumn<Config>, PlainColumn<Config>>;

}  // namespace groupmm::decode
