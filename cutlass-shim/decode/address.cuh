// The decode kernels take leading dimensions under 4 GiB, so an address needs one 32-bit multiply.
#pragma once

#include <cstdint>
#include <type_traits>

namespace groupmm::decode {

template <class T>
__device__ __forceinline__ T* strided_at(T* first, uint32_t ld_bytes, unsigned strided) {
  using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
  return reinterpret_cast<T*>(reinterpret_cast<Byte*>(first) + uint64_t(ld_bytes) * strided);
}

}  // namespace groupmm::decode
