// The auxiliary kernels that quantise rows to FP8.
#include "quantize.cuh"

#include "activation.cuh"
#include "auxiliary.cuh"
#include "scales.cuh"

namespace groupmm::experts {
namespace {

struct Params {
  gmm_quantize work;
  bool has_blocks;  // whether a team has GMM_BLOCK columns of a row, or else the row
  int maxima;       // how many `maxima_kernel` leaves

  __host__ __device__ int units_across() const { return has_blocks ? blocks_across(work.cols) : 1; }

  // How many of a team's columns share a scale: a power of two.
  __device__ int shared_cols() const { return has_blocks ? work.format.block_cols : GMM_BLOCK; }

  // Which of its row's scales this lane writes. It is negative for none.
  __device__ int scale_of(const Place& at) const {
    const bool is_first = has_blocks ? at.count > 0 && (at.col & (shared_cols() - 1)) == 0
                                     : at.is_first && at.block == 0;
    return is_first ? at.col >> (__ffs(shared_cols()) - 1) : -1;
  }
};

template <class T>
__device__ __forceinline__ Floats read(const gmm_quantize& work, const Place& at) {
  if (!work.has_activation) return load<T>(work.from, at.row, at.col, at.count).to_floats();
  Floats values;
  specialize(work.activation.formula, [&](const gmm_formula& formula) {
    values = activations_at<T>(work.activation, formula, at.row, at.col, at.count).to_floats();
  });
  return values;
}

// `scaling_of` has refused any type but the two E4M3.
__device__ inline Divisor scale_for(const gmm_quantize& work, unsigned largest) {
  const bool is_ocp = work.format.element == GMM_E4M3;
  return Divisor(experts::scale_for(largest, is_ocp ? e4m3::kLargest : e4m3_fnuz::kLargest));
}

__device__ __forceinline__ Vector<uint8_t> quantized(const gmm_quantize& work, const Floats& values,
                                                     const Divisor& scale) {
  return work.format.element == GMM_E4M3 ? experts::quantized<e4m3>(values, scale)
                                         : experts::quantized<e4m3_fnuz>(values, scale);
}

// Writes a vector, and a scale unless `which` is negative, to each row that a row of `from` has.
__device__ __forceinline__ void write(const gmm_quantize& work, int from_row, int col, int count,
                                      const Vector<uint8_t>& vector, int which = -1,
                                      float scale = 0) {
  constexpr int kAtOnce = 4;
  const auto put = [&](int row) {
    store(work.to, row, col, count, vector);
    if (which >= 0) *element_at<float>(work.scales, row, which) = scale;
  };
  if (!work.row_of_slot) return put(from_row);
#pragma unroll 1
  for (int first = 0; first < work.top_k; first += kAtOnce) {
    int rows[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      rows[i] = first + i < work.top_k ? work.row_of_slot[from_row * work.top_k + first + i] : -1;
    }
#pragma unroll
    for (const int row : rows) {
      if (row >= 0) put(row);
    }
  }
}

// Each CTA leaves the largest magnitude that it has met.
template <class T>
__global__ void __launch_bounds__(kThreads) maxima_kernel(GROUPMM_GRID_CONSTANT Params params) {
  static_assert(kTeams == kTeamLanes, "one team reduces the teams' maxima");
  __shared__ unsigned of_teams[kTeams];
  const gmm_quantize& work = params.work;
  unsigned largest = 0;
  pdl_sync();
  for_each_block(work.rows, blocks_across(work.cols), work.cols, [&](const Place& at) {
    largest = largest_of(load<T>(work.from, at.row, at.col, at.count).to_floats(), largest);
  });
  largest = team_largest(largest);
  if (threadIdx.x % kTeamLanes == 0) of_teams[threadIdx.x / kTeamLanes] = largest;
  __syncthreads();
  largest = team_largest(of_teams[threadIdx.x % kTeams]);
  if (threadIdx.x == 0) work.maxima[blockIdx.x] = largest;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    whole_tensor_kernel(GROUPMM_GRID_CONSTANT Params params) {
  const gmm_quantize& work = params.work;
  unsigned largest = 0;
  pdl_sync();
  for (int i = threadIdx.x % kTeamLanes; i < params.maxima; i += kTeamLanes) {
    largest = max(largest, work.maxima[i]);
  }
  const Divisor scale = scale_for(work, team_largest(largest));
  if (blockIdx.x == 0 && threadIdx.x == 0) *static_cast<float*>(work.scales.data) = scale.value;
  for_each_block(work.rows, blocks_across(work.cols), work.cols, [&](const Place& at) {
    const Floats values = load<T>(work.from, at.row, at.col, at.count).to_floats();
    store(work.to, at.row, at.col, at.count, quantized(work, values, scale));
  });
}

// What lies past a unit's first block is read twice.
template <class T>
__global__ void __launch_bounds__(kThreads) quantize_kernel(GROUPMM_GRID_CONSTANT Params params) {
  const gmm_quantize& work = params.work;
  pdl_sync();
  const int rows = work.live_rows ? *work.live_rows : work.rows;
  for_each_block(rows, params.units_across(), work.cols, [&](const Place& at) {
    const auto for_the_rest = [&](auto use) {
      if (params.has_blocks || at.count == 0) return;
      if (work.has_activation) {
#pragma unroll 1
        for (int col = at.col + GMM_BLOCK; col < work.cols; col += GMM_BLOCK) {
          use(col, activations_at<T>(work.activation, work.activation.formula, at.row, col,
                                     min(work.cols - col, kVectorCols))
                       .to_floats());
        }
        return;
      }
#pragma unroll 2
      for (int col = at.col + GMM_BLOCK; col < work.cols; col += GMM_BLOCK) {
        use(col, load<T>(work.from, at.row, col, work.cols - col).to_floats());
      }
    };
    const Floats first = read<T>(work, at);
    unsigned largest = largest_of(first, 0);
    for_the_rest([&](int, const Floats& values) { largest = largest_of(values, largest); });
    const Divisor scale = scale_for(work, team_largest(largest, params.shared_cols()));
    write(work, at.row, at.col, at.count, quantized(work, first, scale), params.scale_of(at),
          scale.value);
    for_the_rest([&](int col, const Floats& values) {
      write(work, at.row, col, work.cols - col, quantized(work, values, scale));
    });
  });
}

// For rows that are already quantised.
__global__ void __launch_bounds__(kThreads) copy_kernel(GROUPMM_GRID_CONSTANT Params params) {
  const gmm_quantize& work = params.work;
  pdl_sync();
  const int rows = work.live_rows ? *work.live_rows : work.rows;
  for_each_block(rows, blocks_across(work.cols), work.cols, [&](const Place& at) {
    const gmm_matrix& from = work.from_scales;
    const unsigned cols = work.from_format.block_cols;
    const int which = params.scale_of(at), block = cols == GMM_WHOLE ? 0 : at.col / cols;
    const float scale = which < 0 ? 0
                                  : read_scale(work.from_format.scale, from.data,
                                               at.row * from.row_stride + block * from.col_stride);
    write(work, at.row, at.col, at.count, load<uint8_t>(work.from, at.row, at.col, at.count), which,
          scale);
  });
}

}  // namespace

template <class T>
void Quantizer<T>::launch(const Job& job, const gmm_quantize& work) {
  const Scaling scaling = scaling_of(work.format);
  Params params{work, scaling == Scaling::kBlock};
  if (work.from_format.has_scales) {
    expect_dtype(work.from_format.scale, kScaleTypes, "scales");
    const unsigned ctas = ctas_for(job, work.rows, blocks_across(work.cols));
    return enqueue(job, copy_kernel, {ctas, kThreads}, params);
  }
  if (scaling != Scaling::kTensor) {
    const unsigned ctas = ctas_for(job, work.rows, params.units_across());
    return enqueue(job, quantize_kernel<T>, {ctas, kThreads}, params);
  }
  const unsigned wanted = ctas_for(job, work.rows, blocks_across(work.cols));
  const unsigned ctas = params.maxima = std::min<unsigned>(wanted, GMM_MOST_MAXIMA);
  enqueue(job, maxima_kernel<T>, {ctas, kThreads}, params);
  enqueue(job, whole_tensor_kernel<T>, {ctas, kThreads}, params);
}

template <class T>
void Quantizer<T>::preload() {
  for (const auto kernel :
       {maxima_kernel<T>, whole_tensor_kernel<T>, quantize_kernel<T>, copy_kernel}) {
    groupmm::preload(kernel);
  }
}

template struct Quantizer<bf16>;
template struct Quantizer<f16>;
template struct Quantizer<f32>;

}  // namespace groupmm::experts
