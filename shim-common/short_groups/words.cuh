// Elements as they lie in memory, packed into registers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "runtime.h"

namespace groupmm::short_groups {

template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

template <class T, int kCount>
struct Packed {
  static constexpr int kPerWord = sizeof(uint32_t) / sizeof(T), kBits = 8 * sizeof(T);

  alignas(sizeof(T) * kCount < 4
              ? 4
              : sizeof(T) * kCount) uint32_t words[(kCount + kPerWord - 1) / kPerWord];

  __device__ __forceinline__ Bits<T> get(int i) const {
    return words[i / kPerWord] >> i % kPerWord * kBits;
  }
  // The element was zero.
  __device__ __forceinline__ void set(int i, Bits<T> bits) {
    words[i / kPerWord] |= uint32_t(bits) << i % kPerWord * kBits;
  }
};

// What a lane loads at once.
constexpr int kChunkBytes = 16;

template <class T>
using Chunk = Packed<T, kChunkBytes / sizeof(T)>;

}  // namespace groupmm::short_groups
