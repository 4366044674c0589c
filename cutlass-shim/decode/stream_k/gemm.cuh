// The host code of the stream-K kernel, and its instances.
#pragma once

#include <numeric>

#include "../config.cuh"
#include "kernel.cuh"
#include "quantized_formats.cuh"

namespace groupmm::decode::stream_k {

// A slot GEMM's tiles are narrow, so that a few experts have enough of them for all SMs.
template <class Input>
using OnSlots = Config<Input, SlotScheduler, 16, 16, /*most warps=*/12>;
using Quantizing = Config<e4m3, SlotScheduler, 8, 16, /*most warps=*/12, Operands::kResidentA>;
template <class Input>
using Dequantizing = Config<Input, SlotScheduler, 8, 16, /*most warps=*/12, Operands::kQuantizedB>;
template <class Input>
using OnOffsets = Config<Input, OffsetScheduler, 32, 32, /*most warps=*/8>;

inline int most_shared_bytes(const Job& job) {
  int bytes;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, job.queue.device),
        "asking for the size of shared memory");
  return bytes;
}

template <class Arguments>
void reserve_shared(void (*kernel)(Arguments), int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
}

inline int bits_of_b(const gmm_gemm& gemm) {
  const gmm_dtype element = gemm.b.format.element;
  return element == GMM_E2M1 || element == GMM_U4 ? 4 : element == GMM_E4M3 ? 8 : 16;
}

// Sets all that depends on the format of a quantised B.
inline void take_quantized_b(const gmm_gemm& gemm, Params& params) {
  const gmm_operand& b = gemm.b;
  const gmm_format& format = b.format;
  const int bits = bits_of_b(gemm), k = gemm.shape.k, stage_k = kRowBytes * 8 / bits;
  const int block_k = format.block_rows == GMM_WHOLE ? round_up(k + 1, stage_k) : format.block_rows;
  // A k-block may begin within a block.
  const int most_blocks = ceil_div(stage_k + block_k - std::gcd(stage_k, block_k), block_k);
  const auto table = [&](const gmm_stack& stack, int bytes) {
    return BlockTable{static_cast<const char*>(stack.first.data),
                      stack.group_stride * bytes,
                      stack.first.col_stride * bytes,
                      bytes,
                      k > 0 ? ceil_div(k, block_k) * bytes : -kVectorBytes,
                      round_up((most_blocks - 1) * bytes, kVectorBytes) + kVectorBytes};
  };
  QuantizedB& own = params.quantized;
  own.codes = format.element == GMM_E4M3 ? Codes::kFp8
              : format.element == GMM_U4
                  ? (format.scale == gemm.a.format.element ? Codes::kInt4 : Codes::kInt4InF32)
              : format.scale == GMM_E8M0 ? Codes::kMxfp4
                                         : Codes::kNvfp4;
  own.row_bytes = int64_t(k) * bits / 8;
  own.stage_k = stage_k;
  own.block_k = block_k;
  own.scales = table(b.scales, format.scale == GMM_E4M3 ? 1 : scale_bytes(format.scale));
  if (format.has_zero_points) own.zero_points = table(b.zero_points, sizeof(int32_t));
  own.global_scales = b.global_scales;
  own.table_bytes =
      kOriginsBytes + kMmaCols * (own.scales.stage_bytes + own.zero_points.stage_bytes);

  params.b.first.col_stride = b.first.col_stride * bits / 8;
  params.b.group_stride = b.group_stride * bits / 8;
  params.k_blocks = std::max(1, ceil_div(k, stage_k));
  params.scale_cols = format.block_cols == GMM_WHOLE ? INT_MAX : format.block_cols;
  params.scales.b_dtype = format.scale;
  params.scales.split_col = format.split_col;
  params.scales.split_block = ceil_div<unsigned>(format.split_col, params.scale_cols.divisor);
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
  if constexpr (Config::kDequantizes) take_quantized_b(gemm, params);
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
  arguments.stages_offset = round_up(arguments.resident_offset + resident_bytes,
                                     Config::kDequantizes ? kRowBytes : kLineBytes);
  const int warp_bytes = kStages * Stage<Config>::bytes(params);
  const int warps =
      std::min(Config::kMostWarps, (shared_bytes - arguments.stages_offset) / warp_bytes);
  if (warps < 1) throw std::invalid_argument("shared memory has no room for a stream-K warp");
  params.warps = warps;
  reserve_shared(gemm_kernel<Config>, shared_bytes);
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
inline SlotScheduler::Prefetch plan_prefetch(const gmm_gemm& gemm, const Grid& grid,
                                             int64_t resident_bytes) {
  // What memory delivers while a CTA starts. Loading and quantising a resident A takes about as
  // long as loading twice its size would.
  constexpr int64_t kStartBytes = 32 << 10;
  const gmm_slots& slots = gemm.slots->slots;
  if (gemm.b.list || gemm.b.first.col_stride != gemm.shape.k) return {};
  const int count = experts::slots_of(slots), warps = grid.threads / kWarpSize;
  const int64_t pieces = ceil_div<int64_t>(grid.ctas * warps, count) * slots.tokens;
  const int64_t stride =
      int64_t(gemm.shape.k) * gemm.shape.n * bits_of_b(gemm) / 8 / pieces / kLineBytes * kLineBytes;
  const int64_t bytes = std::min(stride, (kStartBytes + 2 * resident_bytes) / warps);
  return {count, gemm.b.group_stride * bits_of_b(gemm) / 8, stride, unsigned(bytes)};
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
  // Rows of A fill the stages beside a quantised B, so few rows to an expert allow more warps.
  const bool is_short = Config::kDequantizes && count <= 2 * slots.experts;
  // An expert has more rows than there are tokens only if a token repeats its id.
  Arguments<Config> arguments{
      params_for<Config>(job, setup, std::min(slots.tokens, Config::kBlockM >> is_short))};
  setup.finish_without_tiles();
  arguments.resident_rows = !Config::kQuantizes ? 0 : sums ? count : slots.tokens;
  const int terms_bytes =
      sums ? share_columns(arguments.params, count, Config::kPairs, shared_bytes / 6) : 0;
  const Grid grid = lay_out(arguments, terms_bytes, shared_bytes);
  const int resident_bytes =
      Config::kQuantizes ? arguments.stages_offset - arguments.resident_offset : 0;
  arguments.scheduler = {slots, slots.top_k, plan_prefetch(gemm, grid, resident_bytes), sums};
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
gmm_shape tile_of(int rows = Config::kBlockM) {
  return {rows, Config::kBlockN, Config::kBlockK};
}

template <class Config>
Kernel describe(const std::string& method, gmm_shape tile, gmm_operation operation,
                const std::string& architecture = "sm80") {
  using Input = typename Config::Input;
  // FP8 is upcast first, which halves the rate, and dequantising halves it again.
  constexpr unsigned kMacsPerCycle = Config::kDequantizes ? 210 : kIsFp8<Input> ? 500 : 1000;
  Kernel kernel = describe_gemm<Input>(
      architecture + "_" + name_of<Input>() + "_" + method + "_" + name_of(tile), tile,
      kMacsPerCycle);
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
  if constexpr (Config::kDequantizes) {
    static_assert(kListedBlockK == kLaneK);
    kernel.inputs = quantized_formats<Input>({GMM_E4M3});
    kernel.features &= ~GMM_TAKES_OPERAND_LISTS;
    kernel.features |= GMM_TAKES_ANY_BLOCK_COLS | GMM_TAKES_ANY_BLOCK_ROWS;
    kernel.b.contiguous_multiple = kLaneK;
  }
  return kernel;
}

// For ragged rows with a quantised B. The same code serves without an activation and with one.
template <class Config>
std::vector<Kernel> describe_quantized(gmm_shape tile, unsigned macs_per_cycle,
                                       const std::string& architecture) {
  Kernel plain = describe<Config>("quantized", tile, GMM_GEMM, architecture);
  Kernel fused = describe<Config>("quantized_activated", tile, GMM_ACTIVATED_GEMM, architecture);
  plain.macs_per_cycle = fused.macs_per_cycle = macs_per_cycle;
  plain.features |= GMM_TAKES_GATHER | GMM_TAKES_ALPHA;
  fused.features |= GMM_TAKES_GATHER;
  fused.outputs = kDtypeSet<typename Config::Input>;
  return {plain, fused};
}

template <class Input>
Kernel slot_instance() {
  Kernel kernel = describe<OnSlots<Input>>("slots", tile_of<OnSlots<Input>>(), GMM_SLOT_GEMM);
  if (kIsFp8<Input>) kernel.features |= GMM_TAKES_UNQUANTIZED_A;
  kernel.launch = launch_on_slots<Input>;
  kernel.preload = [] {
    groupmm::preload(gemm_kernel<OnSlots<Input>>);
    if constexpr (kIsFp8<Input>) groupmm::preload(gemm_kernel<Quantizing>);
  };
  return kernel;
}

template <class Input>
Kernel dequantizing_instance() {
  using Config = Dequantizing<Input>;
  Kernel kernel = describe<Config>("quantized_slots", tile_of<Config>(), GMM_SLOT_GEMM);
  kernel.launch = launch_config_on_slots<Config>;
  kernel.preload = [] { groupmm::preload(gemm_kernel<Config>); };
  return kernel;
}

// In 16 bits it is only worth its place with an activation, since sliced-K is as fast without. In
// FP8 the launch that quantises the activations computes them too.
template <class Input>
Kernel offset_instance(int tile_rows) {
  const gmm_shape tile = tile_of<OnOffsets<Input>>(tile_rows);
  Kernel kernel = kIsFp8<Input> ? describe<OnOffsets<Input>>("stream_k", tile, GMM_GEMM)
                                : describe<OnOffsets<Input>>("activated", tile, GMM_ACTIVATED_GEMM);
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
  std::vector all{slot_instance<Input>(), offset_instance<Input>(16), offset_instance<Input>(32)};
  if constexpr (!kIsFp8<Input>) all.push_back(dequantizing_instance<Input>());
  return all;
}

}  // namespace groupmm::decode::stream_k
