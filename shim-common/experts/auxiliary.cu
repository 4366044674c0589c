// The family of auxiliary kernels, and those of them that activate rows.
#include "activation.cuh"
#include "adapters.cuh"
#include "auxiliary.cuh"
#include "sparse/index.cuh"

namespace groupmm::experts {
namespace {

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
  specialize(activation.formula, [&](const gmm_formula& formula) {
    for_each_activation(work, [&](const Place& at) {
      store(work.activations, at.row, at.col, at.count,
            activations_at<T>(activation, formula, at.row, at.col, at.count));
    });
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
    if (work.activations.data) store(work.activations, at.row, at.col, at.count, weighted);
    store(activation.hidden_gradient, at.row, place.cols[0], place.counts[0], gradient.first);
    store(activation.hidden_gradient, at.row, place.cols[1], place.counts[1], gradient.second);
    const float sum = team_sum(partial);
    if (at.is_first) *element_at<float>(activation.partials, at.row, at.block) = sum;
  });
}

template <class T>
void launch(const Job& job) {
  const gmm_work& work = job.launch.work;
  switch (job.launch.kind) {
    case GMM_LAUNCH_ROUTE:
      return route(job, work.route);
    case GMM_LAUNCH_ROUTE_SORTED:
      return route_sorted(job, work.route_sorted);
    case GMM_LAUNCH_GATHER:
      return Permuter<T>::gather(job, work.permute);
    case GMM_LAUNCH_ACTIVATE: {
      const gmm_activation& activation = work.activate.activation;
      return run_blocks(job, activation.is_backward ? differentiate_kernel<T> : activate_kernel<T>,
                        work.activate, slots_of(work.activate.routing),
                        blocks_across(activation.width));
    }
    case GMM_LAUNCH_COMBINE:
      return Permuter<T>::combine(job, work.permute);
    case GMM_LAUNCH_ROUTING_GRADIENT:
      return Permuter<T>::routing_gradient(job, work.routing_gradient);
    case GMM_LAUNCH_QUANTIZE:
      return Quantizer<T>::launch(job, work.quantize);
    case GMM_LAUNCH_INDEX:
      return sparse::index_blocks(job, work.index);
    case GMM_LAUNCH_WIDEN:
      return Widener<T>::launch(job, work.widen);
    case GMM_LAUNCH_CONVERT:
      return Converter<T>::launch(job, work.convert);
    case GMM_LAUNCH_ADAPTER_IDS:
      return find_adapters(job, work.adapter_ids);
    case GMM_LAUNCH_GEMM:
      break;
  }
  throw std::invalid_argument("no auxiliary kernel takes this kind of launch");
}

template <class T>
void preload_all() {
  preload(activate_kernel<T>);
  preload(differentiate_kernel<T>);
  preload_route();
  preload_route_sorted();
  Permuter<T>::preload();
  sparse::preload_indexing();
  Quantizer<T>::preload();
  Widener<T>::preload();
  Converter<T>::preload();
  preload_find_adapters();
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
                                 .run_on_hardware = {90},
                                 .interpreted = {0x90a, 0x942, 0x950},
                                 .kernels = kernels});

}  // namespace
}  // namespace groupmm::experts
