// How the auxiliary kernels move through memory. A lane has a vector of 8 columns, and a team of 16
// neighbouring lanes has a block of GMM_BLOCK columns.
#pragma once

#include "operand.cuh"
#include "warp.cuh"
#include "words.cuh"

namespace groupmm::experts {

constexpr int kVectorCols = 8, kTeamLanes = GMM_BLOCK / kVectorCols;

struct Floats {
  float values[kVectorCols];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// Its elements stay packed, so that a load is not waited for until they are used.
template <class T>
struct Vector : Packed<T, kVectorCols> {
  static constexpr int kBits = 8 * sizeof(T);
  static_assert(kBits == 8 || kBits == 16 || kBits == 32);

  __device__ __forceinline__ static Vector rounded(const Floats& floats) {
    static_assert(kBits != 8);
    Vector vector{};
#pragma unroll
    for (int i = 0; i < kVectorCols; ++i) {
      if constexpr (kBits == 16) {
        if (i % 2) vector.words[i / 2] = downcast_pair<T>(floats[i - 1], floats[i]);
      }
      if constexpr (kBits == 32) vector.words[i] = __float_as_uint(floats[i]);
    }
    return vector;
  }

  __device__ __forceinline__ Floats to_floats() const {
    static_assert(kBits != 8);
    Floats floats;
#pragma unroll
    for (int i = 0; i < kVectorCols; ++i) {
      if constexpr (kBits == 16) floats[i] = upcast(from_bits<T>(this->get(i)));
      if constexpr (kBits == 32) floats[i] = __uint_as_float(this->get(i));
    }
    return floats;
  }
};

template <class T>
__device__ T* element_at(const gmm_matrix& matrix, int row, int col) {
  return static_cast<T*>(matrix.data) + row * matrix.row_stride + col * matrix.col_stride;
}

template <class T>
__device__ bool is_vector(const gmm_matrix& matrix, const void* first, int count) {
  return count >= kVectorCols && matrix.col_stride == 1 &&
         uintptr_t(first) % alignof(Vector<T>) == 0;
}

// At any strides. Zeros stand for what lies past `count`, which may be any number.
template <class T>
__device__ __forceinline__ Vector<T> load(const gmm_matrix& from, int row, int col, int count) {
  const auto* first = element_at<const Bits<T>>(from, row, col);
  if (is_vector<T>(from, first, count)) return *reinterpret_cast<const Vector<T>*>(first);
  Vector<T> vector{};
#pragma unroll
  for (int i = 0; i < kVectorCols; ++i, first += from.col_stride) {
    if (i < count) vector.set(i, *first);
  }
  return vector;
}

template <class T>
__device__ __forceinline__ void store(const gmm_matrix& to, int row, int col, int count,
                                      const Vector<T>& vector) {
  auto* first = element_at<Bits<T>>(to, row, col);
  if (is_vector<T>(to, first, count)) {
    *reinterpret_cast<Vector<T>*>(first) = vector;
    return;
  }
#pragma unroll
  for (int i = 0; i < kVectorCols; ++i, first += to.col_stride) {
    if (i < count) *first = vector.get(i);
  }
}

// Every lane gets the same bits. The whole warp calls it.
template <class T, class Combine>
__device__ T over_team(T value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kTeamLanes; distance *= 2) {
    value = combine(value, of_lane(lane() ^ distance, value));
  }
  return value;
}

__device__ inline float team_sum(float term) {
  return over_team(term, [](float a, float b) { return a + b; });
}

}  // namespace groupmm::experts
