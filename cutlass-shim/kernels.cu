#include "kernels.cuh"

#include <cstdio>

#include "serving/family.cuh"

namespace groupmm {
namespace {

// The architectures of the devices that can run some code.
struct Range {
  unsigned first, last;
  unsigned excluded = 0;
};

// nvcc lists what this file is built for in rising order, as 800 for sm80.
constexpr unsigned kBuiltArchitectures[] = {__CUDA_ARCH_LIST__};

// The part of a range in which the portable kernels run too, since every family needs some of them.
constexpr Range built_part(Range range) {
  for (const unsigned built : kBuiltArchitectures) {
    if (built / 10 >= range.first && built / 10 != range.excluded)
      return {built / 10, range.last, range.excluded};
  }
  return {UINT32_MAX, range.last};
}

constexpr bool is_built(Range range) { return built_part(range).first <= range.last; }

constexpr Range kHopper{90, 90};
#if defined(GROUPMM_SM100_STAND_IN)
constexpr Range kBlackwell = kHopper;
#elif CUDART_VERSION >= 12090
constexpr Range kBlackwell{100, 109, 101};  // sm_100f; sm101 is a family of its own
#else
constexpr Range kBlackwell{100, 100};  // sm_100a
#endif

void add(KernelTable& table, gmm_kernel kernel, Launcher launcher, Range range, bool has_run) {
  static char names[256][8];
  std::snprintf(names[range.first], sizeof names[0], "sm%u", range.first);
  kernel.architecture = names[range.first];
  kernel.first_architecture_id = range.first;
  kernel.last_architecture_id = range.last;
  kernel.excluded_architecture_id = range.excluded;
  kernel.support = has_run ? GMM_RUN_ON_HARDWARE : GMM_ONLY_COMPILED;
  table.descriptors.push_back(kernel);
  table.launchers.push_back(launcher);
}

// Each architecture has machine code and PTX, which serve later GPUs up to one that has its own.
void add_portable(KernelTable& table, const Listing& listing) {
  constexpr size_t kCount = std::size(kBuiltArchitectures);
  for (size_t i = 0; i < kCount; ++i) {
    const unsigned first = kBuiltArchitectures[i] / 10;
    const unsigned last = i + 1 < kCount ? kBuiltArchitectures[i + 1] / 10 - 1 : UINT32_MAX;
    add(table, listing.kernel, listing.launcher, {first, last}, first == kHopper.first);
  }
}

template <class Family>
void add_portable(KernelTable& table, const gmm_kernel& kernel) {
  add_portable(table, {kernel, {Family::launch, Family::preload}});
}

template <class Family>
void add_sm80(KernelTable& table, const char* name, unsigned rate) {
  using Input = typename Family::Input;
  gmm_kernel kernel =
      describe_tuned<Input>(name, {Family::kBlockM, Family::kBlockN, Family::kBlockK}, rate);
  kernel.uses_tf32 = std::is_same_v<Input, f32>;
  kernel.a.max_line_stride_bytes = kernel.b.max_line_stride_bytes = UINT32_MAX;
  kernel.shared_bytes = Family::kSharedBytes;
  add_portable<Family>(table, kernel);
}

template <class Input>
gmm_kernel describe_activated(const char* name, int rows) {
  gmm_kernel kernel = describe_sm90<Input>(name, rows);
  kernel.operation = GMM_ACTIVATED_PRODUCT;
  kernel.a = {GMM_ROW_MAJOR};
  kernel.d = {GMM_ROW_MAJOR, 8};
  kernel.outputs = GMM_ONLY_INPUT_TYPE;
  kernel.lacks_accumulate = true;
  return kernel;
}

template <class Family>
void add_hopper(KernelTable& table, const gmm_kernel& kernel) {
  if constexpr (is_built(kHopper)) {
    add(table, kernel, {Family::launch, Family::preload}, kHopper, true);
  }
}

template <class Input>
void add_sm90_sparse(KernelTable& table, const char* name, int cols) {
  gmm_kernel kernel = describe_sparse<Input>(name, cols, 2048);
  kernel.tuned = true;
  kernel.alignment_bytes = 16;
  add_hopper<Sm90Sparse<Input>>(table, kernel);
}

template <class Input, Layouts kLayouts, bool kWritesF32, int kSms>
void add_sm100(KernelTable& table, const char* name) {
  if constexpr (is_built(kBlackwell)) {
    using Family = Sm100Gemm<Input, kLayouts, kWritesF32, kSms>;
    // The rate is NVIDIA's figure, twice Hopper's.
    gmm_kernel kernel =
        describe_product<Input>(name, {Family::kBlockM, Family::kBlockN, Family::kBlockK}, 4096);
    kernel.tuned = true;
    kernel.alignment_bytes = 16;
    kernel.a = {kLayouts == Layouts::cr ? GMM_COLUMN_MAJOR : GMM_ROW_MAJOR, 8};
    kernel.b = {kLayouts == Layouts::rc ? GMM_COLUMN_MAJOR : GMM_ROW_MAJOR, 8};
    kernel.d = {GMM_ROW_MAJOR, 8};
    kernel.outputs = kWritesF32 ? GMM_ONLY_F32 : GMM_ONLY_INPUT_TYPE;
    kernel.lacks_bias = true;
    kernel.lacks_accumulate = !kWritesF32;
    kernel.sms_per_tile = kSms;
    add(table, kernel, {Family::launch, Family::preload, Family::workspace_bytes},
        built_part(kBlackwell), false);
  }
}

template <class Math, class Input, int kDepth>
void add_general(KernelTable& table, const char* name, unsigned rate) {
  using Family = FallbackGemm<Math, Input, kDepth>;
  gmm_kernel kernel =
      describe_product<Input>(name, {Family::kTileSize, Family::kTileSize, kDepth}, rate);
  kernel.uses_tf32 = std::is_same_v<Math, tf32>;
  kernel.widens = kIsFp8<Input>;
  add_portable<Family>(table, kernel);
}

template <class Math, class Input>
void add_general_sparse(KernelTable& table, const char* name, unsigned rate) {
  gmm_kernel kernel = describe_sparse<Input>(name, 128, rate);
  kernel.uses_tf32 = std::is_same_v<Math, tf32>;
  add_portable<FallbackSparse<Math, Input>>(table, kernel);
}

template <class Family>
gmm_kernel describe_serving(const char* name, unsigned rate, bool stores_runs) {
  gmm_kernel kernel = describe_product<typename Family::Input>(
      name, {Family::kBlockM, Family::kBlockN, Family::kBlockK}, rate);
  kernel.tuned = true;
  kernel.alignment_bytes = 16;
  kernel.a = {GMM_ROW_MAJOR, 0, UINT32_MAX};
  kernel.b = {GMM_STRIDED, 0, UINT32_MAX};
  if (stores_runs) {
    kernel.d = {GMM_ROW_MAJOR, 8, UINT32_MAX};
    kernel.outputs = GMM_ONLY_INPUT_TYPE;
  }
  kernel.sms_per_tile = Family::kSplits;
  kernel.blocks_per_sm = Family::kCtasPerSm;
  return kernel;
}

template <class Family>
void add_where_it_runs(KernelTable& table, const gmm_kernel& kernel) {
  if constexpr (Family::kNeedsHopper) {
    add_hopper<Family>(table, kernel);
  } else {
    add_portable<Family>(table, kernel);
  }
}

template <class Family>
void add_serving(KernelTable& table, const char* name, unsigned rate) {
  gmm_kernel kernel = describe_serving<Family>(name, rate, Family::kIsWide);
  kernel.is_for_segments = true;
  kernel.shared_bytes = Family::kSharedBytes;
  kernel.sweeps = Family::kIsWide;
  add_where_it_runs<Family>(table, kernel);
}

template <class Family>
void add_direct(KernelTable& table, const char* name, unsigned rate) {
  gmm_kernel kernel = describe_serving<Family>(name, rate, true);
  kernel.a.line_granule = 8;
  if (!Family::kIsWide) kernel.b.layout = GMM_COLUMN_MAJOR;
  kernel.lacks_bias = kernel.lacks_accumulate = true;
  add_where_it_runs<Family>(table, kernel);
}

template <class Family>
void add_short(KernelTable& table, const char* name, unsigned rate) {
  add_portable<Family>(table, Family::describe(name, rate, false));
}

}  // namespace

#define ADD_SHORT(type, rows, cols, steps, warps, blocks, rate)  \
  add_short<SmallMGemm<type, rows, cols, steps, warps, blocks>>( \
      table, "fallback_" #type "_small_m_" #rows "x" #cols, rate);
#define SERVING_NAME(family, type, reach, rows, cols, depth, splits)                        \
  (splits > 1 ? family "_" #type "_" #reach "_" #rows "x" #cols "x" #depth "_split" #splits \
              : family "_" #type "_" #reach "_" #rows "x" #cols "x" #depth)
#define ADD_SERVING(family, type, rate, reach, rows, cols, depth, stages, down, across, deep, \
                    blocks, splits)                                                           \
  add_serving<ServingGemm<type, Reach::reach, rows, cols, depth, stages, down, across, deep,  \
                          blocks, splits>>(                                                   \
      table, SERVING_NAME(family, type, reach, rows, cols, depth, splits), rate);
#define ADD_DIRECT(family, type, rate, reach, cols, depth, warps, blocks, splits) \
  add_direct<DirectGemm<type, Reach::reach, cols, depth, warps, blocks, splits>>( \
      table, SERVING_NAME(family, type, direct, 16, cols, depth, splits), rate);
#define ADD_SM80(math, input, rows, cols, depth, stages, rate) \
  add_sm80<Sm80Gemm<input, rows, cols, depth, stages>>(        \
      table, "sm80_" #math "_" #rows "x" #cols "x" #depth, rate);
#define ADD_SM100(type, layouts, writes_f32, sms, tile)                             \
  add_sm100<type, Layouts::layouts, writes_f32, sms>(                               \
      table, writes_f32 ? "sm100_" #type "_" #layouts "_" tile "_" #sms "sm_to_f32" \
                        : "sm100_" #type "_" #layouts "_" tile "_" #sms "sm");

KernelTable list_kernels() {
  KernelTable table;
#define GROUPMM_SM80(...) ADD_SM80(bf16, bf16, __VA_ARGS__) ADD_SM80(f16, f16, __VA_ARGS__)
#define GROUPMM_SM80_TF32(...) ADD_SM80(tf32, f32, __VA_ARGS__)
#define GROUPMM_SM90(type, rows) \
  add_hopper<Sm90Gemm<type>>(table, describe_sm90<type>("sm90_" #type "_" #rows "x256x64", rows));
#define GROUPMM_SM90_ACTIVATED(type, rows) \
  add_hopper<Sm90Activated<type>>(         \
      table, describe_activated<type>("sm90_" #type "_activated_" #rows "x256x64", rows));
#define GROUPMM_SM90_FAMILY(list)                                                              \
  if constexpr (is_built(kHopper)) {                                                           \
    std::vector<Listing> list();                                                               \
    for (const auto& [kernel, launcher] : list()) add(table, kernel, launcher, kHopper, true); \
  }
#define GROUPMM_SM90_SPARSE(cols)                                \
  add_sm90_sparse<bf16>(table, "sm90_bf16_sparse_" #cols, cols); \
  add_sm90_sparse<f16>(table, "sm90_f16_sparse_" #cols, cols);
#define GROUPMM_SM100(layouts, writes_f32)              \
  ADD_SM100(bf16, layouts, writes_f32, 1, "128x256x64") \
  ADD_SM100(bf16, layouts, writes_f32, 2, "256x256x64") \
  ADD_SM100(f16, layouts, writes_f32, 1, "128x256x64")  \
  ADD_SM100(f16, layouts, writes_f32, 2, "256x256x64")
#define GROUPMM_SHORT(...) ADD_SHORT(bf16, __VA_ARGS__) ADD_SHORT(f16, __VA_ARGS__)
#define GROUPMM_SHORT_F32(...) ADD_SHORT(f32, __VA_ARGS__)
#define GROUPMM_GENERAL(math, input, depth, rate)                                     \
  add_general<math, input, depth>(table, "fallback_" #math "_128x128x" #depth, rate); \
  add_general_sparse<math, input>(table, "fallback_" #math "_sparse_128", rate);
#define GROUPMM_GENERAL_FP8(input, name, depth, rate) \
  add_general<bf16, input, depth>(table, "fallback_" name "_as_bf16_128x128x" #depth, rate);
#define GROUPMM_FAMILY(list)   \
  std::vector<Listing> list(); \
  for (const Listing& listing : list()) add_portable(table, listing);
#include "kernels.def"
#define GROUPMM_SERVING_SM80(...) \
  ADD_SERVING("sm80", bf16, __VA_ARGS__) ADD_SERVING("sm80", f16, __VA_ARGS__)
#define GROUPMM_SERVING_SM90(...) \
  ADD_SERVING("sm90", bf16, __VA_ARGS__) ADD_SERVING("sm90", f16, __VA_ARGS__)
#define GROUPMM_DIRECT_SM80(...) \
  ADD_DIRECT("sm80", bf16, __VA_ARGS__) ADD_DIRECT("sm80", f16, __VA_ARGS__)
#define GROUPMM_DIRECT_SM90(...) \
  ADD_DIRECT("sm90", bf16, __VA_ARGS__) ADD_DIRECT("sm90", f16, __VA_ARGS__)
#include "serving/kernels.def"
  return table;
}

}  // namespace groupmm
