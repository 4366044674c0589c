// The auxiliary kernels that move an expert layer's rows. No sum's order depends on the grid.
#include "activation.cuh"
#include "auxiliary.cuh"
#include "sparse/index.cuh"

namespace groupmm::experts {
namespace {

constexpr int kSlotsAtOnce = 4;

// The type of a GEMM's output that has yet to be multiplied by its row's weight.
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

// Scratch rows are aligned, and padded to whole vectors.
template <class T>
__device__ Vector<T>& scratch_vector(const gmm_matrix& rows, int row, int col) {
  return *reinterpret_cast<Vector<T>*>(element_at<T>(rows, row, 0) + col);
}

template <class Row, class T>
__device__ __forceinline__ Vector<Row> weighted(const Vector<T>& vector, float weight) {
  Floats values = vector.to_floats();
#pragma unroll
  for (float& value : values.values) value *= weight;
  return Vector<Row>::rounded(values);
}

// It goes by tokens, so that each is read once however many rows it has.
template <class T>
__global__ void __launch_bounds__(kThreads) gather_kernel(GROUPMM_GRID_CONSTANT gmm_gather work) {
  const gmm_routing& routing = work.routing;
  const gmm_matrix& rows = work.rows.matrix;
  pdl_sync();
  for_each_block(routing.tokens, blocks_across(work.cols), work.cols, [&](const Place& at) {
    const Vector<T> token = load<T>(work.tokens, at.row, at.col, at.count);
    for (int first = 0; first < routing.top_k && at.count > 0; first += kSlotsAtOnce) {
      const RowsOfSlots slots(routing, at.row, first);
#pragma unroll
      for (const int row : slots.rows) {
        if (row < 0) continue;
        if (!work.is_weighted) {
          scratch_vector<T>(rows, row, at.col) = token;
        } else if (work.rows.dtype == GMM_F32) {
          scratch_vector<f32>(rows, row, at.col) = weighted<f32>(token, routing.weight_of_row[row]);
        } else {
          scratch_vector<T>(rows, row, at.col) = weighted<T>(token, routing.weight_of_row[row]);
        }
      }
    }
  });
}

// Calls `visit` as `for_each_block` does, for the activations of the rows that have an expert.
template <class Visit>
__device__ __forceinline__ void for_each_activation(const gmm_activate& work, Visit visit) {
  const int width = work.activation.width;
  for_each_block(work.routing.bounds[work.routing.experts], blocks_across(width), width, visit);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    activate_kernel(GROUPMM_GRID_CONSTANT gmm_activate work) {
  const gmm_activation& activation = work.activation;
  pdl_sync();
  for_each_activation(work, [&](const Place& at) {
    const Hidden<T> hidden = load_hidden<T>(activation, at.row, {activation, at.col, at.count});
    const Vector<T> values = Vector<T>::rounded(activate(activation.formula, hidden).values);
    store(work.activations, at.row, at.col, at.count, values);
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    differentiate_kernel(GROUPMM_GRID_CONSTANT gmm_activate work) {
  const gmm_activation& activation = work.activation;
  pdl_sync();
  for_each_activation(work, [&](const Place& at) {
    const HiddenPlace place(activation, at.col, at.count);
    const auto [gradient, weighted, partial] =
        differentiate(activation.formula, load_hidden<T>(activation, at.row, place),
                      load<Unweighted<T>>(work.gradient, at.row, at.col, at.count),
                      activation.weight_of_row[at.row]);
    store(work.activations, at.row, at.col, at.count, weighted);
    store(activation.hidden_gradient, at.row, place.cols[0], place.counts[0], gradient.first);
    store(activation.hidden_gradient, at.row, place.cols[1], place.counts[1], gradient.second);
    const float sum = team_sum(partial);
    if (at.is_first) *element_at<float>(activation.partials, at.row, at.block) = sum;
  });
}

template <class T>
__device__ __forceinline__ void add_rows(const gmm_combine& work, const RowsOfSlots& slots, int col,
                                         Floats& totals) {
  Vector<T> vectors[kSlotsAtOnce] = {};
  float weights[kSlotsAtOnce] = {};
#pragma unroll
  for (int i = 0; i < kSlotsAtOnce; ++i) {
    const int row = slots.rows[i];
    if (row < 0) continue;
    vectors[i] = scratch_vector<T>(work.rows.matrix, row, col);
    weights[i] = work.is_weighted ? work.routing.weight_of_row[row] : 1;
  }
#pragma unroll
  for (int i = 0; i < kSlotsAtOnce; ++i) {
    const Floats terms = vectors[i].to_floats();
#pragma unroll
    for (int c = 0; c < kVectorCols; ++c) totals[c] = fmaf(weights[i], terms[c], totals[c]);
  }
}

template <class T, class Row>
__global__ void __launch_bounds__(kThreads) combine_kernel(GROUPMM_GRID_CONSTANT gmm_combine work) {
  const gmm_typed& to = work.tokens;
  const int top_k = work.routing.top_k;
  pdl_sync();
  for_each_block(work.routing.tokens, blocks_across(work.cols), work.cols, [&](Place at) {
    Floats totals{};
    for (int first = 0; first < top_k && at.count > 0; first += kSlotsAtOnce) {
      add_rows<Row>(work, {work.routing, at.row, first}, at.col, totals);
    }
    if (to.dtype == GMM_F32) {
      store(to.matrix, at.row, at.col, at.count, Vector<f32>::rounded(totals));
    } else {
      store(to.matrix, at.row, at.col, at.count, Vector<T>::rounded(totals));
    }
  });
}

// This lane's part of a token's `dy` times an expert's bias.
template <class T>
__device__ __forceinline__ float times_bias(const gmm_routing_gradient& work, int token, int expert,
                                            int col) {
  float sum = 0;
  for (; col < work.cols; col += GMM_BLOCK) {
    const int count = work.cols - col;
    const Floats dy = load<T>(work.dy, token, col, count).to_floats();
    const Floats bias = work.bias.dtype == GMM_F32
                            ? load<f32>(work.bias.matrix, expert, col, count).to_floats()
                            : load<T>(work.bias.matrix, expert, col, count).to_floats();
#pragma unroll
    for (int i = 0; i < kVectorCols; ++i) sum = fmaf(dy[i], bias[i], sum);
  }
  return sum;
}

// A team has a slot.
template <class T>
__global__ void __launch_bounds__(kThreads)
    routing_gradient_kernel(GROUPMM_GRID_CONSTANT gmm_routing_gradient work) {
  const int top_k = work.routing.top_k, blocks = work.partials_per_row;
  pdl_sync();
  for_each_block(slots_of(work.routing), 1, 0, [&](const Place& at) {
    const int slot = at.row, token = slot / top_k, row = work.routing.row_of_slot[slot];
    float sum = 0;
    for (int block = at.col / kVectorCols; row >= 0 && block < blocks; block += kTeamLanes) {
      sum += *element_at<const float>(work.partials, row, block);
    }
    if (row >= 0 && work.bias.matrix.data) {
      // The id is negative only if the caller has changed it since the sort.
      sum += times_bias<T>(work, token, max(expert_of(work.routing, work.ids, slot), 0), at.col);
    }
    sum = team_sum(sum);
    if (!at.is_first) return;
    with_type(work.gradient.dtype, [&](auto* type) {
      using Gradient = std::remove_pointer_t<decltype(type)>;
      *element_at<Gradient>(work.gradient.matrix, token, slot % top_k) = downcast<Gradient>(sum);
    });
  });
}

template <class Work>
void run(const Job& job, void (*kernel)(Work), const Work& work, int rows, int blocks) {
  enqueue(job, kernel, {ctas_for(job, rows, blocks), kThreads}, work);
}

template <class T>
void launch(const Job& job) {
  const gmm_work& work = job.launch.work;
  switch (job.launch.kind) {
    case GMM_LAUNCH_ROUTE:
      return route(job, work.route);
    case GMM_LAUNCH_GATHER: {
      const gmm_gather& gather = work.gather;
      expect_dtype(gather.rows.dtype, gather.is_weighted ? kDtypeSet<T, f32> : kDtypeSet<T>,
                   "gathered rows");
      return run(job, gather_kernel<T>, gather, gather.routing.tokens, blocks_across(gather.cols));
    }
    case GMM_LAUNCH_ACTIVATE: {
      const gmm_activation& activation = work.activate.activation;
      return run(job, activation.is_backward ? differentiate_kernel<T> : activate_kernel<T>,
                 work.activate, slots_of(work.activate.routing), blocks_across(activation.width));
    }
    case GMM_LAUNCH_COMBINE: {
      const gmm_combine& combine = work.combine;
      expect_dtype(combine.rows.dtype, kDtypeSet<T, Unweighted<T>>, "combined rows");
      expect_dtype(combine.tokens.dtype, kDtypeSet<T, f32>, "combined tokens");
      const auto kernel =
          combine.rows.dtype == GMM_F32 ? combine_kernel<T, Unweighted<T>> : combine_kernel<T, T>;
      return run(job, kernel, combine, combine.routing.tokens, blocks_across(combine.cols));
    }
    case GMM_LAUNCH_ROUTING_GRADIENT: {
      const gmm_routing_gradient& given = work.routing_gradient;
      expect_ids(given.ids);
      expect_dtype(given.gradient.dtype, kFloatTypes, "the routing weights' gradient");
      if (given.bias.matrix.data) expect_dtype(given.bias.dtype, kDtypeSet<T, f32>, "the bias");
      return run(job, routing_gradient_kernel<T>, given, slots_of(given.routing), 1);
    }
    case GMM_LAUNCH_QUANTIZE:
      return Quantizer<T>::launch(job, work.quantize);
    case GMM_LAUNCH_INDEX:
      return sparse::index_blocks(job, work.index);
    case GMM_LAUNCH_GEMM:
      break;
  }
  throw std::invalid_argument("no auxiliary kernel takes this kind of launch");
}

template <class T>
void preload_all() {
  preload(gather_kernel<T>);
  preload(activate_kernel<T>);
  preload(differentiate_kernel<T>);
  preload(combine_kernel<T, T>);
  preload(combine_kernel<T, Unweighted<T>>);
  preload(routing_gradient_kernel<T>);
  preload_route();
  sparse::preload_indexing();
  Quantizer<T>::preload();
}

template <class T>
Kernel instance() {
  Kernel kernel = describe_gemm<T>("aux_" + name_of<T>(), {1, 1, 1}, 1);
  kernel.operation = GMM_AUX;
  kernel.outputs = kDtypeSet<T, f32>;
  kernel.launch = launch<T>;
  kernel.preload = preload_all<T>;
  return kernel;
}

std::vector<Kernel> kernels(unsigned) {
  return {instance<bf16>(), instance<f16>(), instance<f32>()};
}

const Registration registration({.order = 70,
                                 .interpreted = {0x90a, 0x942, 0x950},
                                 .kernels = kernels});

}  // namespace
}  // namespace groupmm::experts
