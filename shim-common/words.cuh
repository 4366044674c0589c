// Elements as they lie in memory, packed into registers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "runtime.h"

namespace groupmm {

template <class T>
using Bits = std::conditional_t<sizeof(T) == 1, uint8_t,
                                std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;

// The widest load of one lane.
constexpr int kVectorBytes = 16;

template <class T, int kCount>
struct Packed {
  static constexpr int kPerWord = sizeof(uint32_t) / sizeof(T), kBits = 8 * sizeof(T);
  static constexpr int kWords = (kCount + kPerWord - 1) / kPerWord;

  alignas(std::min<int>(kWords * sizeof(uint32_t), kVectorBytes)) uint32_t words[kWords];

  __device__ __forceinline__ Bits<T> get(int i) const {
    return words[i / kPerWord] >> i % kPerWord * kBits;
  }
  // The element was zero.
  __device__ __forceinline__ void set(int i, Bits<T> bits) {
    words[i / kPerWord] |= uint32_t(bits) << i % kPerWord * kBits;
  }
};

template <class T>
using Vec128 = Packed<T, kVectorBytes / sizeof(T)>;

}  // namespace groupmm
