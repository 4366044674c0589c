// Quantises rows to FP8. A scale is the largest magnitude over the format's largest value.
#include <cfloat>

#include "activation.cuh"
#include "auxiliary.cuh"
#include "scales.cuh"

namespace groupmm::experts {
namespace {

struct Params {
  gmm_quantize work;
  bool has_blocks;  // whether a team has a block of a row, with its own scale, or else the row
  int maxima;       // how many `maxima_kernel` leaves

  __host__ __device__ int units_across() const { return has_blocks ? blocks_across(work.cols) : 1; }
};

template <class T>
__device__ __forceinline__ Floats read(const gmm_quantize& work, int row, int col, int count) {
  const gmm_activation& activation = work.activation;
  if (!work.has_activation) {
    return load<T>(work.from, work.row_index ? work.row_index[row] : row, col, count).to_floats();
  }
  const Hidden<T> hidden = load_hidden<T>(activation, row, {activation, col, count});
  return Vector<T>::rounded(activate(activation.formula, hidden).values).to_floats();
}

// As bits, magnitudes keep their order, and NaN is the largest.
__device__ inline unsigned largest_of(const Floats& values, unsigned largest) {
#pragma unroll
  for (const float value : values.values) largest = max(largest, __float_as_uint(fabsf(value)));
  return largest;
}

__device__ inline unsigned team_largest(unsigned own) {
  return over_team(own, [](unsigned a, unsigned b) { return max(a, b); });
}

// `scaling_of` has refused any type but the two E4M3.
__device__ inline float scale_for(const gmm_quantize& work, unsigned largest) {
  const float most = work.format.element == GMM_E4M3 ? e4m3::kLargest : e4m3_fnuz::kLargest;
  const float scale = __uint_as_float(largest) / most;
  return scale < FLT_MIN ? FLT_MIN : scale;
}

__device__ __forceinline__ void write(const gmm_quantize& work, int row, int col, int count,
                                      Floats values, float scale) {
#pragma unroll
  for (float& value : values.values) value /= scale;
  if (work.format.element == GMM_E4M3) {
    store(work.to, row, col, count, Vector<e4m3>::rounded(values));
  } else {
    store(work.to, row, col, count, Vector<e4m3_fnuz>::rounded(values));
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
  const float scale = scale_for(work, team_largest(largest));
  if (blockIdx.x == 0 && threadIdx.x == 0) *static_cast<float*>(work.scales.data) = scale;
  for_each_block(work.rows, blocks_across(work.cols), work.cols, [&](const Place& at) {
    const Floats values = load<T>(work.from, at.row, at.col, at.count).to_floats();
    write(work, at.row, at.col, at.count, values, scale);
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
#pragma unroll 2
      for (int col = at.col + GMM_BLOCK; col < work.cols; col += GMM_BLOCK) {
        use(col, load<T>(work.from, at.row, col, work.cols - col).to_floats());
      }
    };
    const Floats first = read<T>(work, at.row, at.col, at.count);
    unsigned largest = largest_of(first, 0);
    for_the_rest([&](int, const Floats& values) { largest = largest_of(values, largest); });
    const float scale = scale_for(work, team_largest(largest));
    if (at.is_first) *element_at<float>(work.scales, at.row, at.block) = scale;
    write(work, at.row, at.col, at.count, first, scale);
    for_the_rest([&](int col, const Floats& values) {
      write(work, at.row, col, work.cols - col, values, scale);
    });
  });
}

}  // namespace

template <class T>
void Quantizer<T>::launch(const Job& job, const gmm_quantize& work) {
  const Scaling scaling = scaling_of(work.format);
  Params params{work, scaling == Scaling::kBlock};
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
  for (const auto kernel : {maxima_kernel<T>, whole_tensor_kernel<T>, quantize_kernel<T>}) {
    groupmm::preload(kernel);
  }
}

template struct Quantizer<bf16>;
template struct Quantizer<f16>;
template struct Quantizer<f32>;

}  // namespace groupmm::experts
