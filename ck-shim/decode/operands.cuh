// A lane's rows of A and columns of B, a k-block at a time: their loads and their MFMAs.
#pragma once

#include "config.cuh"

namespace groupmm::decode {

// A load of what lies past K reads these instead. It then needs no branch, and nothing has to wait
// for its result in order to mask it.
alignas(sizeof(Fragment)) static __device__ const uint32_t kZeros[kLaneK / 2] = {};

template <class T>
using Global = const __attribute__((address_space(1))) T*;

template <class T>
__device__ __forceinline__ Global<T> or_zeros(const void* address, bool is_there) {
  return (Global<T>)(is_there ? address : kZeros);
}

// The same value, which all lanes have. A loop otherwise holds each test of it in two registers.
template <class T>
__device__ __forceinline__ T tested_anew(T value) {
  asm volatile("" : "+s"(value));
  return value;
}

// A scale whose type only the launch knows. A branch would make the compiler wait for all loads, so
// each size has a load, and those of the other sizes read zeros.
struct LoadedScale {
  // Widening these would wait for them.
  uint32_t word;
  uint16_t half;
  uint8_t byte;

  __device__ __forceinline__ static LoadedScale at(gmm_dtype dtype, const char* scale,
                                                   bool is_there) {
    const int bytes = tested_anew(scale_bytes(dtype));
    return {*or_zeros<uint32_t>(scale, is_there & (bytes == 4)),
            *or_zeros<uint16_t>(scale, is_there & (bytes == 2)),
            *or_zeros<uint8_t>(scale, is_there & (bytes == 1))};
  }

  __device__ __forceinline__ float value(gmm_dtype dtype) const {
    dtype = tested_anew(dtype);
    const auto if_it_is = [&](gmm_dtype known, uint32_t bits) {
      return __float_as_uint(scale_value(known, bits)) & -uint32_t(dtype == known);
    };
    return __uint_as_float(word | if_it_is(GMM_BF16, half) | if_it_is(GMM_F16, half) |
                           if_it_is(GMM_E8M0, byte));
  }
};

// A lane's part of a k-block of one row or column, as the MFMAs take it. Only FP8 has the scale.
template <class Config>
struct Slice {
  Fragment fragments[Config::kFragments];
  float scale;

  // It is computed by here. Were that put off past the next load, its stage would need a copy,
  // which would wait for the load.
  __device__ __forceinline__ void settle() {
#pragma unroll
    for (Fragment& fragment : fragments) asm volatile("" : "+v"(fragment));
  }
};

// Of a line in the type of A, for the k-block from `k` on. It ends at `end` or earlier.
template <class Config>
__device__ __forceinline__ void load_line(Thread thread, const typename Config::Input* line, int k,
                                          int end, Fragment (&fragments)[Config::kFragments]) {
#pragma unroll
  for (int i = 0; i < Config::kFragments; ++i) {
    // Beside quantised weights, a lane has all of its fragments or none.
    const int leader = Config::kIsQuantized ? 0 : i;
    const int own = k + Config::place_of(thread, leader) * Config::kFragmentK;
    fragments[i] = or_zeros<Fragment>(line + own, own < end)[i - leader];
  }
}

template <class Input>
__device__ __forceinline__ Fragment for_matrix_cores(Fragment loaded) {
  return mfma::kIsHalved<Input> ? mfma::halved_as_fnuz(loaded) : loaded;
}

// The scales of a row of FP8. With other types it does nothing.
template <class Config>
class RowScales {
 public:
  RowScales() = default;
  __device__ __forceinline__ RowScales(const Params& params, int row)
      : first_(static_cast<const float*>(params.scales.a.data) + row * params.scales.a.row_stride),
        stride_(params.scales.a.col_stride) {}

  __device__ __forceinline__ float load(int k, int end) const {
    if constexpr (!kIsFp8<typename Config::Input>) return 0;
    return *or_zeros<float>(first_ + unsigned(k) / kBlockK * stride_, k < end);
  }

  // From each lane's own row, to the rows that it has sums for.
  __device__ __forceinline__ static Sums spread(Thread thread, float loaded) {
    Sums scales{};
    if constexpr (kIsFp8<typename Config::Input>) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) scales[i] = of_lane(thread.first_sum_row() + i, loaded);
    }
    return scales;
  }

 private:
  const float* first_;
  int64_t stride_;
};

// Of the first element of a column of a group's matrix.
template <class T, class Stack>
__device__ const T* address_in(const Stack& stack, int group, int col) {
  return static_cast<const T*>(stack.first.data) + group * stack.group_stride +
         col * stack.first.col_stride;
}

// A column of B in the type of A.
template <class Config>
class PlainColumn {
  using Input = typename Config::Input;

 public:
  struct Loaded {
    Fragment fragments[Config::kFragments];
    LoadedScale scale;
  };

  // It has one kind of codes, where `QuantizedColumn` has several.
  struct Plain {};

  template <class Use>
  __device__ __forceinline__ static void with_codes(const Params&, Use use) {
    use(Plain());
  }

  PlainColumn() = default;
  __device__ __forceinline__ PlainColumn(const Params& params, int group, int col) {
    const Operand& b = params.b;
    data_ = address_in<Input>(b, group, col);
    if (b.list) {
      const Global<gmm_matrix> own = (Global<gmm_matrix>)b.list + group;
      data_ = static_cast<const Input*>(own->data) + col * own->col_stride;
    }
    if constexpr (kIsFp8<Input>) {
      const Scales& scales = params.scales;
      scales_ = scales.b_address(group, 0, scales.n_block_of(col));
      scale_bytes_ = scales.b_row_bytes;
      scale_dtype_ = scales.b_dtype;
    }
  }

  __device__ __forceinline__ Loaded load(Plain, Thread thread, int k, int end) const {
    Loaded loaded{};
    load_line<Config>(thread, data_, k, end, loaded.fragments);
    if constexpr (kIsFp8<Input>) {
      const char* const scale = scales_ + unsigned(k) / kBlockK * scale_bytes_;
      loaded.scale = LoadedScale::at(scale_dtype_, scale, k < end);
    }
    return loaded;
  }

  __device__ __forceinline__ Slice<Config> slice(Plain, const Loaded& loaded) const {
    Slice<Config> slice{};
#pragma unroll
    for (int i = 0; i < Config::kFragments; ++i) {
      slice.fragments[i] = for_matrix_cores<Input>(loaded.fragments[i]);
    }
    if constexpr (kIsFp8<Input>) slice.scale = loaded.scale.value(scale_dtype_);
    return slice;
  }

 private:
  const Input* data_;
  const char* scales_;
  int64_t scale_bytes_;  // between k-blocks
  gmm_dtype scale_dtype_;
};

// Adds one k-block's product. That of FP8 is summed by itself, and then scaled.
template <class Config>
__device__ __forceinline__ void multiply(const Fragment (&row)[Config::kFragments], Sums row_scales,
                                         const Slice<Config>& col, Sums& sums) {
  using Input = typename Config::Input;
  if constexpr (kIsFp8<Input>) {
    const Sums unscaled = mfma::add<mfma::NativeFp8>(row, col.fragments, Sums{});
    sums += row_scales * col.scale * (mfma::kIsHalved<Input> ? 4 * unscaled : unscaled);
  } else {
    sums = mfma::add<Input>(row, col.fragments, sums);
  }
}

// Runs the k-blocks from `first` to `end`, each of which `load` requests `kStages` turns ahead.
// `use` gets what was loaded, and calls its second argument as soon as it is done with that.
// The last round is filled up with zeros, since an exit from within it would cost waits.
template <int kStages, class Load, class Use>
__device__ __forceinline__ void pipeline(int first, int end, Load load, Use use) {
  // The compiler would otherwise move loads down to their uses, to save registers.
  const auto request = [&](auto& stage, int k) {
    __builtin_amdgcn_sched_barrier(0);
    stage = load(k);
    __builtin_amdgcn_sched_barrier(0);
  };
  decltype(load(first)) stages[kStages];
#pragma unroll
  for (int i = 0; i < kStages; ++i) request(stages[i], first + i * kBlockK);
#pragma unroll 1
  for (int k = first; k < end;) {
#pragma unroll
    for (int i = 0; i < kStages; ++i, k += kBlockK) {
      use(stages[i], [&] { request(stages[i], k + kStages * kBlockK); });
      __builtin_amdgcn_sched_barrier(0);
    }
  }
}

}  // namespace groupmm::decode
