// The passes that move an expert layer's rows. No sum's order depends on the grid.
#include "activation.cuh"
#include "auxiliary.cuh"
#include "sparse/index.cuh"

namespace groupmm {
namespace experts {
namespace {

constexpr int kSlotsAtOnce = 4;

// The type of a product that has yet to be multiplied by its row's weight.
template <class T>
using Unweighted = std::conditional_t<std::is_same_v<T, f16>, f32, T>;

// Those of a token's slots from `first` on, which are loaded together. Negative ones do not exist.
struct RowsOfSlots {
  int rows[kSlotsAtOnce];

  __device__ RowsOfSlots(const gmm_routing& routing, int token, int first) {
    const int* const row_of_slot = routing.row_of_slot + token * routing.top_k;
#pragma unroll
    for (int i = 0; i < kSlotsAtOnce; ++i) {
      rows[i] = first + i < routing.top_k ? row_of_slot[first + i] : -1;
    }
  }
};

// Scratch rows are aligned, and padded to whole runs.
template <class T>
__device__ Vector<T>& scratch_run(const gmm_matrix& rows, int row, int col) {
  return *reinterpret_cast<Vector<T>*>(element_at<T>(rows, row, 0) + col);
}

template <class Config, class T>
__device__ __forceinline__ Vector<Config> weighted(const Vector<T>& run, float weight) {
  Floats values = run.to_floats();
#pragma unroll
  for (float& value : values.values) value *= weight;
  return Vector<Config>::rounded(values);
}

// It goes by tokens, so that each is read once however many rows it has.
template <class T>
__global__ void __launch_bounds__(kThreads) gather_kernel(GROUPMM_IN_PLACE Aux sweep) {
  const gmm_pass& pass = sweep.pass;
  const gmm_routing& routing = sweep.routing;
  pdl_sync();
  for_each_block(routing.tokens, sweep.blocks_across(), pass.cols, [&](const Place& at) {
    const Vector<T> run = load<T>(pass.from.matrix, at.row, at.col, at.count);
    for (int first = 0; first < routing.top_k && at.count > 0; first += kSlotsAtOnce) {
      const RowsOfSlots slots(routing, at.row, first);
#pragma unroll
      for (const int row : slots.rows) {
        if (row < 0) continue;
        if (!pass.is_weighted) {
          scratch_run<T>(pass.to.matrix, row, at.col) = run;
        } else if (pass.to.dtype == GMM_F32) {
          scratch_run<f32>(pass.to.matrix, row, at.col) =
              weighted<f32>(run, routing.weight_of_row[row]);
        } else {
          scratch_run<T>(pass.to.matrix, row, at.col) =
              weighted<T>(run, routing.weight_of_row[row]);
        }
      }
    }
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) activate_kernel(GROUPMM_IN_PLACE Aux sweep) {
  const gmm_activating& activating = sweep.activating;
  pdl_sync();
  for_each_block(sweep.live_rows(), sweep.blocks_across(), sweep.pass.cols, [&](const Place& at) {
    const Hidden<T> hidden = load_hidden<T>(activating, at.row, {activating, at.col, at.count});
    const Vector<T> run = Vector<T>::rounded(activate(activating.activation, hidden).values);
    store(sweep.pass.to.matrix, at.row, at.col, at.count, run);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads) differentiate_kernel(GROUPMM_IN_PLACE Aux sweep) {
  const gmm_activating& activating = sweep.activating;
  const gmm_matrix& activations = sweep.pass.to.matrix;
  pdl_sync();
  for_each_block(sweep.live_rows(), sweep.blocks_across(), sweep.pass.cols, [&](const Place& at) {
    const HiddenPlace place(activating, at.col, at.count);
    const auto [gradient, weighted, dot] =
        differentiate(activating.activation, load_hidden<T>(activating, at.row, place),
                      load<Unweighted<T>>(sweep.pass.from.matrix, at.row, at.col, at.count),
                      activating.weight_of_row[at.row]);
    store(activations, at.row, at.col, at.count, weighted);
    store(activating.hidden_gradient, at.row, place.cols[0], place.counts[0], gradient.first);
    store(activating.hidden_gradient, at.row, place.cols[1], place.counts[1], gradient.second);
    const float sum = team_sum(dot);
    if (at.is_first) *element_at<float>(activating.dots, at.row, at.block) = sum;
  });
}

template <class T>
__device__ __forceinline__ void add_rows(const Aux& sweep, const RowsOfSlots& slots, int col,
                                         Floats& sums) {
  Vector<T> runs[kSlotsAtOnce] = {};
  float weights[kSlotsAtOnce] = {};
#pragma unroll
  for (int i = 0; i < kSlotsAtOnce; ++i) {
    const int row = slots.rows[i];
    if (row < 0) continue;
    runs[i] = scratch_run<T>(sweep.pass.from.matrix, row, col);
    weights[i] = sweep.pass.is_weighted ? sweep.routing.weight_of_row[row] : 1;
  }
#pragma unroll
  for (int i = 0; i < kSlotsAtOnce; ++i) {
    const Floats terms = runs[i].to_floats();
#pragma unroll
    for (int c = 0; c < kVectorCols; ++c) sums[c] = fmaf(weights[i], terms[c], sums[c]);
  }
}

template <class T, class Config>
__global__ void __launch_bounds__(kThreads) combine_kernel(GROUPMM_IN_PLACE Aux sweep) {
  const gmm_typed& to = sweep.pass.to;
  const int top_k = sweep.routing.top_k;
  pdl_sync();
  for_each_block(sweep.routing.tokens, sweep.blocks_across(), sweep.pass.cols, [&](Place at) {
    Floats sums{};
    for (int first = 0; first < top_k && at.count > 0; first += kSlotsAtOnce) {
      add_rows<Config>(sweep, {sweep.routing, at.row, first}, at.col, sums);
    }
    if (to.dtype == GMM_F32) {
      store(to.matrix, at.row, at.col, at.count, Vector<f32>::rounded(sums));
    } else {
      store(to.matrix, at.row, at.col, at.count, Vector<T>::rounded(sums));
    }
  });
}

// This lane's part of a token's `from` times an expert's bias.
template <class T>
__device__ __forceinline__ float times_bias(const gmm_pass& pass, int token, int expert, int col) {
  float sum = 0;
  for (; col < pass.cols; col += GMM_BLOCK) {
    const int count = pass.cols - col;
    const Floats dy = load<T>(pass.from.matrix, token, col, count).to_floats();
    const Floats bias = pass.bias.dtype == GMM_F32
                            ? load<f32>(pass.bias.matrix, expert, col, count).to_floats()
                            : load<T>(pass.bias.matrix, expert, col, count).to_floats();
#pragma unroll
    for (int i = 0; i < kVectorCols; ++i) sum = fmaf(dy[i], bias[i], sum);
  }
  return sum;
}

// A team has a slot.
template <class T>
__global__ void __launch_bounds__(kThreads) score_kernel(GROUPMM_IN_PLACE Aux sweep) {
  const gmm_pass& pass = sweep.pass;
  const int top_k = sweep.routing.top_k, blocks = ceil_div(sweep.activating.width, GMM_BLOCK);
  pdl_sync();
  for_each_block(sweep.slots(), 1, 0, [&](const Place& at) {
    const int slot = at.row, token = slot / top_k, row = sweep.routing.row_of_slot[slot];
    float sum = 0;
    for (int block = at.col / kVectorCols; row >= 0 && block < blocks; block += kTeamLanes) {
      sum += *element_at<const float>(sweep.activating.dots, row, block);
    }
    if (row >= 0 && pass.bias.matrix.data) {
      // The id is negative only if the caller has changed it since the sort.
      sum += times_bias<T>(pass, token, max(sweep.expert_of(slot), 0), at.col);
    }
    sum = team_sum(sum);
    if (!at.is_first) return;
    with_type(pass.to.dtype, [&](auto* type) {
      using Score = std::remove_pointer_t<decltype(type)>;
      *element_at<Score>(pass.to.matrix, token, slot % top_k) = downcast<Score>(sum);
    });
  });
}

template <class T>
void launch(const Job& job) {
  const Aux sweep(*job.launch.pass);
  const auto run = [&](void (*kernel)(Aux), int rows, int blocks_across) {
    enqueue(job, kernel, {blocks_for(job, rows, blocks_across), kThreads}, sweep);
  };
  switch (sweep.pass.kind) {
    case GMM_ROUTE:
      return route(job, sweep);
    case GMM_GATHER:
      return run(gather_kernel<T>, sweep.routing.tokens, sweep.blocks_across());
    case GMM_ACTIVATE:
      return run(sweep.activating.is_backward ? differentiate_kernel<T> : activate_kernel<T>,
                 sweep.slots(), sweep.blocks_across());
    case GMM_COMBINE:
      return run(sweep.pass.from.dtype == GMM_F32 ? combine_kernel<T, Unweighted<T>>
                                                  : combine_kernel<T, T>,
                 sweep.routing.tokens, sweep.blocks_across());
    case GMM_SCORE:
      return run(score_kernel<T>, sweep.slots(), 1);
    case GMM_QUANTIZE:
      return Quantizer<T>::launch(job, sweep);
    case GMM_INDEX:
      return sparse::index_blocks(job, sweep);
  }
}

template <class T>
void preload_all() {
  for (const auto kernel :
       {gather_kernel<T>, activate_kernel<T>, differentiate_kernel<T>, combine_kernel<T, T>,
        combine_kernel<T, Unweighted<T>>, score_kernel<T>}) {
    groupmm::preload(kernel);
  }
  preload_route();
  sparse::preload_indexing();
  Quantizer<T>::preload();
}

template <class T>
Listing list(const char* name) {
  gmm_kernel kernel = describe_product<T>(name, {1, 1, 1}, 1);
  kernel.operation = GMM_PASS;
  return {kernel, {launch<T>, preload_all<T>}};
}

}  // namespace
}  // namespace experts

std::vector<Listing> list_aux() {
  using experts::list;
  return {list<bf16>("aux_bf16"), list<f16>("aux_f16"), list<f32>("aux_f32")};
}

}  // namespace groupmm
