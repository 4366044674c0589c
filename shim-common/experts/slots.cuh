// Reads the caller's routing: which expert each slot has, and with what weight.
#pragma once

#include "registry.cuh"
#include "vectors.cuh"

namespace groupmm::experts {

// The types that `with_type` and `read_integer` know, which the host must check.
constexpr uint32_t kFloatTypes = kDtypeSet<bf16, f16, f32>;
constexpr uint32_t kIntegerTypes = 1u << GMM_I32 | 1u << GMM_I64;

inline void expect_weights(const gmm_typed& weights) {
  if (weights.matrix.data) expect_dtype(weights.dtype, kFloatTypes, "routing weights");
}

inline void expect_slots(const gmm_slots& slots) {
  expect_dtype(slots.ids.dtype, kIntegerTypes, "ids");
  if (slots.expert_map.matrix.data) expect_dtype(slots.expert_map.dtype, kIntegerTypes, "a map");
  expect_weights(slots.weights);
}

// Of a `gmm_slots`, a `gmm_routing` or a `gmm_permutation`.
template <class Slots>
__host__ __device__ int slots_of(const Slots& slots) {
  return slots.tokens * slots.top_k;
}

// Calls `use` with a null pointer to the floating-point type.
template <class Use>
__device__ __forceinline__ auto with_type(gmm_dtype dtype, Use use) {
  return dtype == GMM_F32   ? use(static_cast<f32*>(nullptr))
         : dtype == GMM_F16 ? use(static_cast<f16*>(nullptr))
                            : use(static_cast<bf16*>(nullptr));
}

__device__ inline float read_any(const gmm_typed& from, int row, int col) {
  return with_type(from.dtype, [&](auto* type) {
    return upcast(*element_at<std::remove_pointer_t<decltype(type)>>(from.matrix, row, col));
  });
}

__device__ inline int64_t read_integer(const gmm_typed& from, int row, int col) {
  return from.dtype == GMM_I64 ? *element_at<const int64_t>(from.matrix, row, col)
                               : *element_at<const int32_t>(from.matrix, row, col);
}

// Negative if the expert is elsewhere.
__device__ inline int expert_of_id(const gmm_slots& slots, int64_t id) {
  if (id < 0 || id >= slots.id_count) return -1;
  const int64_t expert = slots.expert_map.matrix.data ? read_integer(slots.expert_map, id, 0) : id;
  return expert < 0 || expert >= slots.experts ? -1 : expert;
}

__device__ inline int expert_of(const gmm_slots& slots, int token, int place) {
  return expert_of_id(slots, read_integer(slots.ids, token, place));
}

__device__ inline int expert_of(const gmm_slots& slots, int slot) {
  return expert_of(slots, slot / slots.top_k, slot % slots.top_k);
}

// That of a slot whose expert is elsewhere may be NaN.
__device__ inline float weight_of(const gmm_typed& weights, int token, int place) {
  return weights.matrix.data ? read_any(weights, token, place) : 1;
}

__device__ inline float weight_of(const gmm_slots& slots, int slot) {
  return weight_of(slots.weights, slot / slots.top_k, slot % slots.top_k);
}

}  // namespace groupmm::experts
