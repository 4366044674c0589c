// From activations to FP8: a scale is the largest magnitude over the format's largest value.
#include <cfloat>

#include "activation.cuh"
#include "auxiliary.cuh"

namespace groupmm::experts {
namespace {

struct Params {
  Aux sweep;
  int maxima;  // how many a whole tensor has left in scratch

  // A team has a block of a row if that has a scale of its own, and otherwise the row.
  __host__ __device__ bool has_blocks() const { return sweep.pass.scaling == GMM_PER_BLOCK; }
  __host__ __device__ int units_across() const { return has_blocks() ? sweep.blocks_across() : 1; }
};

template <class T>
__device__ __forceinline__ Floats read(const Aux& sweep, int row, int col, int count) {
  const gmm_activating& activating = sweep.activating;
  if (!sweep.has_activating) {
    const int line = sweep.has_routing ? sweep.routing.token_of_row[row] : row;
    return load<T>(sweep.pass.from.matrix, line, col, count).to_floats();
  }
  const Hidden<T> hidden = load_hidden<T>(activating, row, {activating, col, count});
  return Vector<T>::rounded(activate(activating.activation, hidden).values).to_floats();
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

__device__ inline float scale_for(const gmm_pass& pass, unsigned largest) {
  const float most = pass.to.dtype == GMM_E4M3 ? e4m3::kLargest : e4m3_fnuz::kLargest;
  const float scale = __uint_as_float(largest) / most;
  return scale < FLT_MIN ? FLT_MIN : scale;
}

__device__ __forceinline__ void write(const gmm_typed& to, int row, int col, int count,
                                      Floats values, float scale) {
#pragma unroll
  for (float& value : values.values) value /= scale;
  if (to.dtype == GMM_E4M3) {
    store(to.matrix, row, col, count, Vector<e4m3>::rounded(values));
  } else {
    store(to.matrix, row, col, count, Vector<e4m3_fnuz>::rounded(values));
  }
}

// Each block leaves the largest magnitude that it has met.
template <class T>
__global__ void __launch_bounds__(kThreads) maxima_kernel(GROUPMM_IN_PLACE Params params) {
  static_assert(kTeams == kTeamLanes, "one team reduces the teams' maxima");
  __shared__ unsigned of_teams[kTeams];
  const gmm_pass& pass = params.sweep.pass;
  unsigned largest = 0;
  pdl_sync();
  for_each_block(pass.rows, params.sweep.blocks_across(), pass.cols, [&](const Place& at) {
    largest = largest_of(load<T>(pass.from.matrix, at.row, at.col, at.count).to_floats(), largest);
  });
  largest = team_largest(largest);
  if (threadIdx.x % kTeamLanes == 0) of_teams[threadIdx.x / kTeamLanes] = largest;
  __syncthreads();
  largest = team_largest(of_teams[threadIdx.x % kTeams]);
  if (threadIdx.x == 0) static_cast<unsigned*>(pass.scratch)[blockIdx.x] = largest;
}

template <class T>
__global__ void __launch_bounds__(kThreads) whole_tensor_kernel(GROUPMM_IN_PLACE Params params) {
  const gmm_pass& pass = params.sweep.pass;
  unsigned largest = 0;
  pdl_sync();
  for (int i = threadIdx.x % kTeamLanes; i < params.maxima; i += kTeamLanes) {
    largest = max(largest, static_cast<const unsigned*>(pass.scratch)[i]);
  }
  const float scale = scale_for(pass, team_largest(largest));
  if (blockIdx.x == 0 && threadIdx.x == 0) *static_cast<float*>(pass.scales.data) = scale;
  for_each_block(pass.rows, params.sweep.blocks_across(), pass.cols, [&](const Place& at) {
    const Floats values = load<T>(pass.from.matrix, at.row, at.col, at.count).to_floats();
    write(pass.to, at.row, at.col, at.count, values, scale);
  });
}

// What lies past a unit's first block is read twice.
template <class T>
__global__ void __launch_bounds__(kThreads) quantize_kernel(GROUPMM_IN_PLACE Params params) {
  const Aux& sweep = params.sweep;
  const gmm_pass& pass = sweep.pass;
  pdl_sync();
  for_each_block(sweep.live_rows(), params.units_across(), pass.cols, [&](const Place& at) {
    const auto for_the_rest = [&](auto use) {
      if (params.has_blocks() || at.count == 0) return;
#pragma unroll 2
      for (int col = at.col + GMM_BLOCK; col < pass.cols; col += GMM_BLOCK) {
        use(col, load<T>(pass.from.matrix, at.row, col, pass.cols - col).to_floats());
      }
    };
    const Floats first = read<T>(sweep, at.row, at.col, at.count);
    unsigned largest = largest_of(first, 0);
    for_the_rest([&](int, const Floats& values) { largest = largest_of(values, largest); });
    const float scale = scale_for(pass, team_largest(largest));
    if (at.is_first) *element_at<float>(pass.scales, at.row, at.block) = scale;
    write(pass.to, at.row, at.col, at.count, first, scale);
    for_the_rest([&](int col, const Floats& values) {
      write(pass.to, at.row, col, pass.cols - col, values, scale);
    });
  });
}

}  // namespace

template <class T>
void Quantizer<T>::launch(const Job& job, const Aux& sweep) {
  Params params{sweep};
  if (sweep.pass.scaling != GMM_PER_TENSOR) {
    const unsigned blocks = blocks_for(job, sweep.most_rows(), params.units_across());
    return enqueue(job, quantize_kernel<T>, {blocks, kThreads}, params);
  }
  const unsigned wanted = blocks_for(job, sweep.pass.rows, sweep.blocks_across());
  const unsigned blocks = params.maxima = std::min<unsigned>(wanted, GMM_MOST_MAXIMA);
  enqueue(job, maxima_kernel<T>, {blocks, kThreads}, params);
  enqueue(job, whole_tensor_kernel<T>, {blocks, kThreads}, params);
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
