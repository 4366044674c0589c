// The auxiliary kernels of a layer's adapters: the copy that gives a factor the type and the layout
// that a GEMM needs, and the look-up of each row's factors in a bank.
#include "adapters.cuh"

#include "auxiliary.cuh"
#include "copy.cuh"

namespace groupmm::experts {
namespace {

// A thread copies so many elements along the last axis, which in 16 bits fill a sector of memory.
constexpr int kRunVectors = 2, kRun = kRunVectors * kVectorCols;

// Neighbouring threads differ along the first of these.
struct Axis {
  int64_t from_stride, to_stride;
  int length;
  bool counts_runs;
};

struct Copy {
  gmm_convert given;
  Axis axes[4];
  int64_t runs;
};

template <class From, class To>
__global__ void __launch_bounds__(kThreads) convert_kernel(GROUPMM_GRID_CONSTANT Copy copy) {
  const gmm_convert& given = copy.given;
  pdl_sync();
  for (int64_t run = blockIdx.x * kThreads + threadIdx.x; run < copy.runs;
       run += gridDim.x * kThreads) {
    From* from = static_cast<From*>(const_cast<void*>(given.from));
    To* to = static_cast<To*>(given.to);
    int count = given.shape[3];
    uint64_t outer = run;
#pragma unroll
    for (const Axis& axis : copy.axes) {
      const int index = outer % unsigned(axis.length);
      outer /= unsigned(axis.length);
      from += index * axis.from_stride;
      to += index * axis.to_stride;
      if (axis.counts_runs) count -= index * kRun;
    }
    Vector<From> vectors[kRunVectors];
#pragma unroll
    for (int i = 0; i < kRunVectors; ++i) {
      const int col = i * kVectorCols;
      vectors[i] = load<From>({from, 0, given.from_strides[3]}, 0, col, count - col);
    }
#pragma unroll
    for (int i = 0; i < kRunVectors; ++i) {
      const int col = i * kVectorCols;
      store({to, 0, given.to_strides[3]}, 0, col, count - col,
            Vector<To>::rounded(vectors[i].to_floats()));
    }
  }
}

struct LookUp {
  gmm_adapter_ids given;
  unsigned* saw_bad_id;
};

// The row has an expert.
__device__ inline int expert_of_row(const gmm_routing& routing, int row) {
  int first = 0, last = routing.experts - 1;
  while (first < last) {
    const int middle = (first + last) / 2;
    if (row < routing.bounds[middle + 1]) {
      last = middle;
    } else {
      first = middle + 1;
    }
  }
  return first;
}

__global__ void __launch_bounds__(kThreads) adapter_ids_kernel(GROUPMM_GRID_CONSTANT LookUp work) {
  const gmm_adapter_ids& given = work.given;
  const gmm_routing& routing = given.routing;
  pdl_sync();
  for (int row = blockIdx.x * kThreads + threadIdx.x; row < slots_of(routing);
       row += gridDim.x * kThreads) {
    const bool is_live = row < routing.bounds[routing.experts];
    const int64_t id = is_live ? read_integer(given.ids, routing.token_of_row[row], 0) : -1;
    if (id >= given.adapters) *work.saw_bad_id = 1;
    const int adapter = id < 0 || id >= given.adapters ? -1 : id;
    given.adapter_of_row[row] = adapter;
    given.matrix_of_row[row] =
        adapter < 0 ? -1 : adapter * routing.experts + expert_of_row(routing, row);
  }
}

Grid grid_for(const Job& job, int64_t threads) {
  return {ctas_for(job, ceil_div<int64_t>(threads, kTeamLanes), 1), kThreads};
}

// Nothing is rounded, so any type serves.
void copy_bits(const Job& job, const gmm_convert& given) {
  const gmm_dtype dtype = given.to_dtype;
  const unsigned bytes = dtype == GMM_F32 ? 4 : dtype == GMM_BF16 || dtype == GMM_F16 ? 2 : 1;
  gmm_strided_copy copy{given.to, given.from, bytes, 4};
  std::copy_n(given.shape, 4, copy.shape);
  std::copy_n(given.to_strides, 4, copy.to_strides);
  std::copy_n(given.from_strides, 4, copy.from_strides);
  copy_strided(copy, job);
}

}  // namespace

template <class T>
void Converter<T>::launch(const Job& job, const gmm_convert& given) {
  if (given.from_dtype == given.to_dtype) return copy_bits(job, given);
  for (const gmm_dtype dtype : {given.from_dtype, given.to_dtype}) {
    expect_dtype(dtype, kDtypeSet<T, f32>, "a factor");
  }
  Copy copy{given, {}, 1};
  for (int i = 0; i < 4; ++i) {
    const int step = i == 3 ? kRun : 1;
    copy.axes[i] = {step * given.from_strides[i], step * given.to_strides[i],
                    ceil_div(given.shape[i], step), i == 3};
    copy.runs *= copy.axes[i].length;
  }
  // A warp then reaches the strided side in whole sectors too.
  std::sort(copy.axes, copy.axes + 4, [](const Axis& a, const Axis& b) {
    return std::min(a.from_stride, a.to_stride) < std::min(b.from_stride, b.to_stride);
  });
  const auto kernel = given.from_dtype == GMM_F32 ? convert_kernel<f32, T> : convert_kernel<T, f32>;
  enqueue(job, kernel, grid_for(job, copy.runs), copy);
}

template <class T>
void Converter<T>::preload() {
  groupmm::preload(convert_kernel<f32, T>);
  groupmm::preload(convert_kernel<T, f32>);
}

template struct Converter<bf16>;
template struct Converter<f16>;
template struct Converter<f32>;

void find_adapters(const Job& job, const gmm_adapter_ids& given) {
  expect_dtype(given.ids.dtype, kIntegerTypes, "the ids of adapters");
  enqueue(job, adapter_ids_kernel, grid_for(job, slots_of(given.routing)),
          LookUp{given, bad_adapters_flag()});
}

void preload_find_adapters() { preload(adapter_ids_kernel); }

}  // namespace groupmm::experts
