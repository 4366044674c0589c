// The serving kernels take strides under 4 GiB, so a line's address needs only a 32-bit product.
#pragma once

#include <cstdint>
#include <type_traits>

namespace groupmm::serving {

template <class T>
__device__ __forceinline__ T* line_at(T* first, uint32_t stride_bytes, unsigned line) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(first) + uint64_t(stride_bytes) * line);
}

}  // namespace groupmm::serving
