// Widens quantised weights to the tokens' type, for the GEMM kernels that take only that.
//
// Most of the traffic is the output, so a lane has what makes one 16-byte store in each of eight
// rows. A warp then loads and stores whole cache lines, and has all of its loads in flight at once.
#include <climits>

#include "auxiliary.cuh"
#include "scales.cuh"

namespace groupmm::experts {
namespace {

// The rows that one lane has, which also share a word of zero points.
constexpr int kLaneRows = 8;
constexpr uint32_t kUsualZeroPoints = 0x88888888;

// The blocks of scales along the rows or the columns.
struct Side {
  unsigned length, split, blocks_before_split;

  static Side of(uint32_t length, uint32_t split) {
    if (length == GMM_WHOLE) return {INT_MAX, 0, 0};
    return {length, split, ceil_div(split, length)};
  }

  // Whether aligned runs of so many elements lie within one block.
  bool holds_runs_of(unsigned count) const {
    return length == INT_MAX || (length % count == 0 && split % count == 0);
  }

  __device__ int block_of(unsigned index) const {
    if (length == 1) return index;
    const bool is_after = index >= split;
    return (index - (is_after ? split : 0)) / length + (is_after ? blocks_before_split : 0);
  }
};

struct Params {
  gmm_widen work;
  Side down, across;
  unsigned lanes_across, lanes;  // of one matrix
  unsigned parts;                // of one matrix, each of which is one turn of a CTA
};

// A lane's first element, and how many rows it has.
struct Corner {
  int group, row, col, rows;
};

// Counts elements.
__device__ inline int64_t index_in(const gmm_stack& stack, int group, int row, int col) {
  return group * stack.group_stride + row * stack.first.row_stride + col * stack.first.col_stride;
}

template <class T>
__device__ T* address_in(const gmm_stack& stack, int group, int row, int col) {
  return static_cast<T*>(stack.first.data) + index_in(stack, group, row, col);
}

template <class Visit>
__device__ __forceinline__ void for_each_corner(const Params& params, Visit visit) {
  const gmm_widen& work = params.work;
  pdl_sync();
  for (unsigned part = blockIdx.x; part < work.groups * params.parts; part += gridDim.x) {
    const int group = part / params.parts;
    if (work.bounds && work.bounds[group] == work.bounds[group + 1]) continue;
    const unsigned index = part % params.parts * kThreads + threadIdx.x;
    if (index >= params.lanes) continue;
    const int row = index / params.lanes_across * kLaneRows;
    const int col = index % params.lanes_across * kVectorCols;
    visit(Corner{group, row, col, min(kLaneRows, work.rows - row)});
  }
}

// The value of element `i` of a word, less its zero point. It is exact.
template <gmm_dtype kElement>
__device__ __forceinline__ float element_value(uint32_t word, int i, uint32_t zero_point) {
  if constexpr (kElement == GMM_E2M1) {
    // Its fields are moved into those of a far smaller f32.
    return __uint_as_float(int32_t(word << (28 - 4 * i)) >> 6 & 0x81c00000) * 0x1p126f;
  } else if constexpr (kElement == GMM_U4) {
    constexpr uint32_t kUnitMantissa = 0x4b000000;
    return __uint_as_float(kUnitMantissa | (word >> 4 * i & 0xf)) -
           __uint_as_float(kUnitMantissa | zero_point);
  } else {
    E4m3<kElement == GMM_E4M3_FNUZ> element;
    element.bits = word >> 8 * i;
    return float(element);
  }
}

// Calls `read` with the type of a scale's bits, and what makes them its value.
template <class Read>
__device__ __forceinline__ void with_scale_type(gmm_dtype dtype, Read read) {
  const auto as = [](gmm_dtype known) {
    return [known](uint32_t bits) { return scale_value(known, bits); };
  };
  if (dtype == GMM_E8M0) return read(uint8_t{}, as(GMM_E8M0));
  if (dtype == GMM_BF16) return read(uint16_t{}, as(GMM_BF16));
  if (dtype == GMM_F16) return read(uint16_t{}, as(GMM_F16));
  if (dtype == GMM_F32) return read(uint32_t{}, as(GMM_F32));
  read(uint8_t{}, [](uint32_t bits) { return element_value<GMM_E4M3>(bits, 0, 0); });
}

__device__ inline uint32_t zero_points_at(const gmm_operand& from, int group, int row, int block) {
  if (!from.format.has_zero_points) return kUsualZeroPoints;
  return *address_in<const uint32_t>(from.zero_points, group, row / kLaneRows, block);
}

// It takes what `has_vectors` accepts.
template <class T, gmm_dtype kElement>
__global__ void __launch_bounds__(kThreads) widen_kernel(GROUPMM_GRID_CONSTANT Params params) {
  constexpr int kPerWord = kElement == GMM_E2M1 || kElement == GMM_U4 ? 8 : 4;
  using Codes = Packed<uint32_t, kVectorCols / kPerWord>;
  const gmm_operand& from = params.work.from;
  const gmm_stack& to = params.work.to;
  for_each_corner(params, [&](const Corner& at) {
    // Loads past the last row repeat it, so that none waits behind a branch.
    const auto for_each_row = [&](const auto* next, int64_t stride, auto take) {
#pragma unroll
      for (int row = 0; row < kLaneRows; ++row) {
        take(row, *next);
        next += row + 1 < at.rows ? stride : 0;
      }
    };
    Codes codes[kLaneRows];
    const uint64_t first = index_in({from.first, from.group_stride}, at.group, at.row, at.col);
    for_each_row(static_cast<const Codes*>(from.first.data) + first / kVectorCols,
                 uint64_t(from.first.row_stride) / kVectorCols,
                 [&](int row, const Codes& loaded) { codes[row] = loaded; });

    const int down = params.down.block_of(at.row), across = params.across.block_of(at.col);
    const uint32_t zero_points =
        kElement == GMM_U4 ? zero_points_at(from, at.group, at.row, across) : 0;
    float scales[kLaneRows];
    with_scale_type(from.format.scale, [&](auto bits, auto value_of) {
      for_each_row(address_in<const decltype(bits)>(from.scales, at.group, down, across),
                   params.down.length == 1 ? from.scales.first.row_stride : 0,
                   [&](int row, uint32_t loaded) { scales[row] = value_of(loaded); });
    });
    if (from.format.has_global_scales) {
      for_each_row(address_in<const float>(from.global_scales, at.group, at.row, 0),
                   from.global_scales.first.row_stride,
                   [&](int row, float global) { scales[row] *= global; });
    }

    T* next = address_in<T>(to, at.group, at.row, at.col);
#pragma unroll
    for (int row = 0; row < kLaneRows; ++row, next += to.first.row_stride) {
      Floats values;
#pragma unroll
      for (int i = 0; i < kVectorCols; ++i) {
        values[i] = element_value<kElement>(codes[row].words[i / kPerWord], i % kPerWord,
                                            zero_points >> 4 * row & 0xf) *
                    scales[row];
      }
      if (row < at.rows) *reinterpret_cast<Vector<T>*>(next) = Vector<T>::rounded(values);
    }
  });
}

__device__ inline float value_at(const Params& params, int group, int row, int col) {
  const gmm_operand& from = params.work.from;
  const gmm_dtype element = from.format.element;
  const int down = params.down.block_of(row), across = params.across.block_of(col);
  float scale;
  with_scale_type(from.format.scale, [&](auto bits, auto value_of) {
    scale = value_of(*address_in<const decltype(bits)>(from.scales, group, down, across));
  });
  if (from.format.has_global_scales) {
    scale *= *address_in<const float>(from.global_scales, group, row, col);
  }
  const auto* const bytes = static_cast<const uint8_t*>(from.first.data);
  const uint64_t index = index_in({from.first, from.group_stride}, group, row, col);
  if (element == GMM_E4M3) return element_value<GMM_E4M3>(bytes[index], 0, 0) * scale;
  if (element == GMM_E4M3_FNUZ) return element_value<GMM_E4M3_FNUZ>(bytes[index], 0, 0) * scale;
  if (element == GMM_E2M1) return element_value<GMM_E2M1>(bytes[index / 2], index % 2, 0) * scale;
  const uint32_t zero_point = zero_points_at(from, group, row, across) >> row % kLaneRows * 4 & 0xf;
  return element_value<GMM_U4>(bytes[index / 2], index % 2, zero_point) * scale;
}

// It takes any strides, alignment and blocks.
template <class T>
__global__ void __launch_bounds__(kThreads)
    widen_elements_kernel(GROUPMM_GRID_CONSTANT Params params) {
  for_each_corner(params, [&](const Corner& at) {
#pragma unroll 1
    for (int i = 0; i < at.rows * kVectorCols; ++i) {
      const int row = at.row + i / kVectorCols, col = at.col + i % kVectorCols;
      if (col >= params.work.cols) continue;
      *address_in<T>(params.work.to, at.group, row, col) =
          downcast<T>(value_at(params, at.group, row, col));
    }
  });
}

// Whether its rows are aligned vectors of elements that have so many bits.
bool are_vectors(const gmm_stack& stack, int bits) {
  const int bytes = std::min(kVectorCols * bits / 8, kVectorBytes);
  return stack.first.col_stride == 1 && uintptr_t(stack.first.data) % bytes == 0 &&
         (stack.first.row_stride | stack.group_stride) % kVectorCols == 0;
}

// Whether each lane's rows are whole vectors, each with one scale.
template <class T>
bool has_vectors(const Params& params) {
  const gmm_operand& from = params.work.from;
  const bool is_packed = from.format.element == GMM_E2M1 || from.format.element == GMM_U4;
  return params.work.cols % kVectorCols == 0 && are_vectors(params.work.to, 8 * sizeof(T)) &&
         are_vectors({from.first, from.group_stride}, is_packed ? 4 : 8) &&
         params.across.holds_runs_of(kVectorCols) && from.global_scales.first.col_stride == 0 &&
         (params.down.length == 1 || params.down.holds_runs_of(kLaneRows));
}

template <class T>
auto vector_kernel(gmm_dtype element) {
  if (element == GMM_E2M1) return widen_kernel<T, GMM_E2M1>;
  if (element == GMM_U4) return widen_kernel<T, GMM_U4>;
  return element == GMM_E4M3 ? widen_kernel<T, GMM_E4M3> : widen_kernel<T, GMM_E4M3_FNUZ>;
}

}  // namespace

template <class T>
void Widener<T>::launch(const Job& job, const gmm_widen& work) {
  const gmm_format& format = work.from.format;
  expect_dtype(format.element, kDtypeSet<e4m3, e4m3_fnuz> | 1u << GMM_E2M1 | 1u << GMM_U4,
               "quantised weights");
  expect_dtype(format.scale, kScaleTypes | kDtypeSet<e4m3>, "scales");
  Params params{work, Side::of(format.block_rows, format.split_row),
                Side::of(format.block_cols, format.split_col)};
  // The output lies in memory, so no count overflows.
  params.lanes_across = ceil_div(work.cols, kVectorCols);
  params.lanes = params.lanes_across * ceil_div(work.rows, kLaneRows);
  params.parts = ceil_div<unsigned>(params.lanes, kThreads);
  const auto kernel =
      has_vectors<T>(params) ? vector_kernel<T>(format.element) : widen_elements_kernel<T>;
  enqueue(job, kernel, {ctas_for(job, work.groups * params.parts, kTeams), kThreads}, params);
}

template <class T>
void Widener<T>::preload() {
  for (const gmm_dtype element : {GMM_E2M1, GMM_U4, GMM_E4M3, GMM_E4M3_FNUZ}) {
    groupmm::preload(vector_kernel<T>(element));
  }
  groupmm::preload(widen_elements_kernel<T>);
}

template struct Widener<bf16>;
template struct Widener<f16>;
template struct Widener<f32>;

}  // namespace groupmm::experts
