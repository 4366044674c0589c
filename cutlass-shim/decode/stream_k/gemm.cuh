// The host code of the stream-K kernel, and its instances.
#pragma once

#include "../config.cuh"
#include "kernel.cuh"

namespace groupmm::decode::stream_k {

// A slot GEMM's tiles are narrow, so that a few experts have enough of them for all SMs.
template <class Input>
using OnSlots = Config<Input, SlotScheduler, 16, 16, /*most warps=*/12>;
using Quantizing = Config<e4m3, SlotScheduler, 8, 16, /*most warps=*/12, /*quantizes=*/true>;
template <class Input>
using OnOffsets = Config<Input, OffsetScheduler, 32, 32, /*most warps=*/8>;

inline int most_shared_bytes(const Job& job) {
  int bytes;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, job.queue.device),
        "asking for the size of shared memory");
  return bytes;
}

// All but `warps`, for a grid that takes the tiles in turn.
template <class Config>
Params params_for(const Job& job, Setup& setup, int tile_rows) {
  using Input = typename Config::Input;
  const gmm_gemm& gemm = job.gemm();
  Params params{};
  params.a = static_cast<const char*>(gemm.a.first.data);
  params.a_ld_bytes = gemm.a.first.row_stride * (Config::kQuantizes ? 2 : sizeof(Input));
  params.b = setup.operand(gemm.b, Ragged::kNone);
  params.output = setup.output();
  params.columns = {2, 1, gemm.shape.n / 2};
  params.k = gemm.shape.k;
  params.token_dtype = gemm.slots ? gemm.epilogue.token_dtype : gemm.d.format.element;
  params.k_blocks = std::max(1, ceil_div(gemm.shape.k, Config::kBlockK));
  params.ctas = job.launch.sms;
  params.tile_rows = tile_rows;
  params.pairs_across = params.columns.pairs;
  params.tiles_across = std::max(1, ceil_div(gemm.shape.n, Config::kBlockN));
  if constexpr (kIsFp8<Input>) {
    params.scales = Scales::of(gemm);
    params.scale_cols = params.scales.block_cols;
  }
  params.scales.bias_is_f16 = gemm.epilogue.bias.format.element == GMM_F16;
  if (const gmm_activation* activation = gemm.epilogue.activation) {
    params.has_activation = true;
    params.formula = activation->formula;
    if (params.formula.gating == GMM_HALVES)
      params.columns = {1, activation->width, activation->width};
  }
  return params;
}

// Lays out shared memory, whose rest goes to as many warps as it has stages for.
template <class Config>
Grid lay_out(Arguments<Config>& arguments, int terms_bytes, int shared_bytes) {
  Params& params = arguments.params;
  arguments.terms_offset = Config::Scheduler::storage_bytes(arguments.scheduler);
  arguments.resident_offset = round_up(arguments.terms_offset + terms_bytes, kLineBytes);
  const int resident_bytes = arguments.resident_rows * ResidentA::pitch(params);
  arguments.stages_offset = round_up(arguments.resident_offset + resident_bytes, kLineBytes);
  const int warp_bytes = kStages * Stage<Config>::bytes(params);
  const int warps =
      std::min(Config::kMostWarps, (shared_bytes - arguments.stages_offset) / warp_bytes);
  if (warps < 1) throw std::invalid_argument("shared memory has no room for a stream-K warp");
  params.warps = warps;
  check(cudaFuncSetAttribute(gemm_kernel<Config>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             shared_bytes),
        "reserving shared memory");
  return {unsigned(params.ctas), unsigned(warps * kWarpSize),
          size_t(arguments.stages_offset + warps * warp_bytes)};
}

template <class Input>
void launch_on_offsets(const Job& job) {
  using Config = OnOffsets<Input>;
  Setup setup(job);
  Arguments<Config> arguments{params_for<Config>(job, setup, job.kernel.tile.m)};
  arguments.scheduler = {setup.finish_without_tiles(), job.gemm().a.row_index};
  const Grid grid = lay_out(arguments, 0, most_shared_bytes(job));
  enqueue(job, gemm_kernel<Config>, grid, arguments);
}

// Gives each CTA an equal range of columns, or several in turn if its terms would not fit in
// `most_bytes`. An SM loads at little over its share of the memory's speed, so none may be idle.
// It returns the size of the terms.
inline int share_columns(Params& params, int slots, int tile_pairs, int most_bytes) {
  const int tile_bytes = slots * tile_pairs * sizeof(float2), pairs = params.columns.pairs;
  const int most_pairs = std::max(1, most_bytes / tile_bytes) * tile_pairs;
  const int turns = ceil_div(ceil_div(pairs, most_pairs), params.ctas.divisor);
  params.pairs_across = ceil_div(pairs, turns * params.ctas);
  params.tiles_across = ceil_div(params.pairs_across, tile_pairs);
  params.ctas = std::min(params.ctas.divisor, ceil_div(pairs, params.pairs_across));
  return params.tiles_across * tile_bytes;
}

// Only a stack of dense matrices has pieces that are sure to lie within it.
template <class Input>
SlotScheduler::Prefetch plan_prefetch(const gmm_gemm& gemm, const Grid& grid,
                                      int64_t resident_bytes) {
  // What memory delivers while a CTA starts. Loading and quantising a resident A takes about as
  // long as loading twice its size would.
  constexpr int64_t kStartBytes = 32 << 10;
  const gmm_slots& slots = gemm.slots->slots;
  if (gemm.b.list || gemm.b.first.col_stride != gemm.shape.k) return {};
  const int count = experts::slots_of(slots), warps = grid.threads / kWarpSize;
  const int64_t pieces = ceil_div<int64_t>(grid.ctas * warps, count) * slots.tokens;
  const int64_t stride =
      int64_t(gemm.shape.k) * gemm.shape.n * sizeof(Input) / pieces / kLineBytes * kLineBytes;
  const int64_t bytes = std::min(stride, (kStartBytes + 2 * resident_bytes) / warps);
  return {count, int64_t(gemm.b.group_stride * sizeof(Input)), stride, unsigned(bytes)};
}

template <class Config>
void launch_config_on_slots(const Job& job) {
  const gmm_gemm& gemm = job.gemm();
  const gmm_slots& slots = gemm.slots->slots;
  experts::expect_slots(slots);
  expect_dtype(gemm.epilogue.token_dtype, kDtypeSet<bf16, f16>, "the tokens of a slot GEMM");
  const int count = experts::slots_of(slots), shared_bytes = most_shared_bytes(job);
  const bool sums = !gemm.epilogue.activation;
  Setup setup(job);
  // An expert has more rows than there are tokens only if a token repeats its id.
  Arguments<Config> arguments{
      params_for<Config>(job, setup, std::min(slots.tokens, Config::kBlockM))};
  setup.finish_without_tiles();
  arguments.resident_rows = !Config::kQuantizes ? 0 : sums ? count : slots.tokens;
  const int terms_bytes =
      sums ? share_columns(arguments.params, count, Config::kPairs, shared_bytes / 6) : 0;
  const Grid grid = lay_out(arguments, terms_bytes, shared_bytes);
  const int resident_bytes = arguments.stages_offset - arguments.resident_offset;
  arguments.scheduler = {slots, slots.top_k,
                         plan_prefetch<typename Config::Input>(gemm, grid, resident_bytes), sums};
  enqueue(job, gemm_kernel<Config>, grid, arguments);
}

template <class Input>
void launch_on_slots(const Job& job) {
  if constexpr (kIsFp8<Input>) {
    if (job.gemm().slots->quantizes) return launch_config_on_slots<Quantizing>(job);
  }
  launch_config_on_slots<OnSlots<Input>>(job);
}

template <class Config>
Kernel describe(const std::string& method, int tile_rows, gmm_operation operation) {
  using Input = typename Config::Input;
  // FP8 is upcast first, which halves the rate.
  constexpr unsigned kMacsPerCycle = kIsFp8<Input> ? 500 : 1000;
  const gmm_shape tile{tile_rows, Config::kBlockN, Config::kBlockK};
  Kernel kernel = describe_gemm<Input>(
      "sm80_" + name_of<Input>() + "_" + method + "_" + name_of(tile), tile, kMacsPerCycle);
  kernel.operation = operation;
  kernel.schedule = GMM_STREAM_K;
  kernel.is_tuned = true;
  kernel.features = GMM_TAKES_RAGGED_ROWS | GMM_TAKES_OPERAND_LISTS | GMM_TAKES_BIAS;
  if constexpr (kIsFp8<Input>) {
    kernel.inputs = scaled_formats(GMM_E4M3, {Scaling::kTensor, Scaling::kRow, Scaling::kBlock});
    kernel.outputs = kDtypeSet<bf16, f16, f32>;
    kernel.features |= kAnyColumnScales | GMM_TAKES_ANY_BLOCK_COLS;
    kernel.upcasts = true;
  } else {
    kernel.outputs = kDtypeSet<Input, f32>;
  }
  kernel.alignment_bytes = kVectorBytes;
  kernel.a = {GMM_ROW_MAJOR, kVectorBytes / sizeof(Input), UINT32_MAX};
  kernel.b = {GMM_COLUMN_MAJOR, kVectorBytes / sizeof(Input), UINT32_MAX};
  kernel.d = kVectorRows;
  return kernel;
}

template <class Input>
Kernel slot_instance() {
  Kernel kernel = describe<OnSlots<Input>>("slots", OnSlots<Input>::kBlockM, GMM_SLOT_GEMM);
  if (kIsFp8<Input>) kernel.features |= GMM_TAKES_UNQUANTIZED_A;
  kernel.launch = launch_on_slots<Input>;
  kernel.preload = [] {
    groupmm::preload(gemm_kernel<OnSlots<Input>>);
    if constexpr (kIsFp8<Input>) groupmm::preload(gemm_kernel<Quantizing>);
  };
  return kernel;
}

// In 16 bits it is only worth its place with an activation, since sliced-K is as fast without. In
// FP8 the launch that quantises the activations computes them too.
template <class Input>
Kernel offset_instance(int tile_rows) {
  Kernel kernel = kIsFp8<Input>
                      ? describe<OnOffsets<Input>>("stream_k", tile_rows, GMM_GEMM)
                      : describe<OnOffsets<Input>>("activated", tile_rows, GMM_ACTIVATED_GEMM);
  kernel.features |= GMM_TAKES_GATHER;
  if constexpr (kIsFp8<Input>) {
    kernel.features |= GMM_TAKES_ALPHA;
  } else {
    kernel.outputs = kDtypeSet<Input>;
  }
  kernel.launch = launch_on_offsets<Input>;
  kernel.preload = [] { groupmm::preload(gemm_kernel<OnOffsets<Input>>); };
  return kernel;
}

// With shorter tiles the same code has room for more warps.
template <class Input>
std::vector<Kernel> kernels(unsigned /*architecture*/) {
  return {slot_instance<Input>(), offset_instance<Input>(16), offset_instance<Input>(32)};
}

}  // namespace groupmm::decode::stream_k
