#include "kernels.cuh"

#include <cstdio>
#include <forward_list>
#include <string>

namespace groupmm {
namespace {

// The build lists what this shim is built for, as 0x90a for gfx90a.
constexpr unsigned kBuiltArchitectures[] = {GROUPMM_ARCHITECTURES};

// For the life of the process, as the table is.
const char* keep(std::string text) {
  static auto& texts = *new std::forward_list<std::string>;
  return texts.emplace_front(std::move(text)).c_str();
}

// A tuned kernel's name gains its architecture.
void add_for(unsigned built, KernelTable& table, gmm_kernel kernel, Launcher launcher) {
  char architecture[16];
  std::snprintf(architecture, sizeof architecture, "gfx%x", built);
  kernel.name = keep((kernel.tuned ? architecture + std::string("_") : "") + kernel.name);
  kernel.architecture = keep(architecture);
  kernel.first_architecture_id = kernel.last_architecture_id = built;
  kernel.support = GMM_INTERPRETED;
  table.descriptors.push_back(kernel);
  table.launchers.push_back(launcher);
}

void add(KernelTable& table, const Listing& listing) {
  for (const unsigned built : kBuiltArchitectures)
    add_for(built, table, listing.kernel, listing.launcher);
}

template <class Family>
void add(KernelTable& table, const gmm_kernel& kernel) {
  add(table, {kernel, {Family::launch, Family::preload}});
}

template <class Input>
std::string name_of() {
  constexpr const char* kNames[] = {"bf16", "f16", "f32", "e4m3", "e4m3fnuz"};  // as in `gmm_dtype`
  return kNames[kDtypeOf<Input>];
}

template <class Family, class Input>
gmm_kernel describe_cdna(const char* shape, unsigned rate) {
  const char* name = keep(name_of<Input>() + shape + (Family::kIsPadded ? "_padded" : ""));
  gmm_kernel kernel =
      describe_product<Input>(name, {Family::kBlockM, Family::kBlockN, Family::kBlockK}, rate);
  kernel.tuned = true;
  kernel.lacks_block_scales = kIsFp8<Input>;
  kernel.alignment_bytes = Family::kVectorBytes;
  kernel.shared_bytes = Family::kSharedBytes;
  // ck_tile loads whole vectors, and is silently wrong on a line that ends within one.
  const auto rule = [](gmm_layout layout, bool along_depth) {
    const bool needs_whole_steps = along_depth && !Family::kIsPadded;
    const uint32_t granule =
        needs_whole_steps ? Family::kBlockK : Family::kVectorBytes / sizeof(Input);
    return gmm_operand_rule{layout, granule, Family::kMaxLineStrideBytes};
  };
  kernel.a = rule(Family::kAAlongDepth ? GMM_ROW_MAJOR : GMM_COLUMN_MAJOR, Family::kAAlongDepth);
  kernel.b = rule(Family::kBAlongDepth ? GMM_COLUMN_MAJOR : GMM_ROW_MAJOR, Family::kBAlongDepth);
  return kernel;
}

template <class Family>
void add_cdna(KernelTable& table, const char* shape, unsigned rate) {
  add<Family>(table, describe_cdna<Family, typename Family::Input>(shape, rate));
}

// Each architecture's matrix cores read one format, and gfx90a's read none.
template <class Family>
void add_cdna_fp8(KernelTable& table, const char* shape, unsigned rate) {
  const gmm_kernel fnuz = describe_cdna<Family, e4m3_fnuz>(shape, rate);
  const gmm_kernel ocp = describe_cdna<Family, e4m3>(shape, rate);
  for (const unsigned built : kBuiltArchitectures) {
    if (built == 0x942) add_for(built, table, fnuz, {Family::launch, Family::preload});
    if (built == 0x950) add_for(built, table, ocp, {Family::launch, Family::preload});
  }
}

template <class Input>
void add_general(KernelTable& table, unsigned rate) {
  using Family = FallbackGemm<Input>;
  const std::string name = "fallback_" + name_of<Input>() + (kIsFp8<Input> ? "_as_bf16" : "") +
                           "_128x128x" + std::to_string(Family::kBlockK);
  const gmm_shape tile{Family::kTileSize, Family::kTileSize, Family::kBlockK};
  gmm_kernel kernel = describe_product<Input>(name.c_str(), tile, rate);
  kernel.widens = kIsFp8<Input>;
  add<Family>(table, kernel);
}

template <class Family>
void add_short(KernelTable& table, const char* name, unsigned rate, bool is_tuned) {
  add<Family>(table, Family::describe(name, rate, is_tuned));
}

}  // namespace

KernelTable list_kernels() {
  KernelTable table;
#define ADD_CDNA(add_row, type, layouts, m, n, k, padded, blocks, rate) \
  add_row<CdnaGemm<type, Layouts::layouts, m, n, k, padded, blocks>>(   \
      table, "_" #layouts "_" #m "x" #n "x" #k, rate);
#define GROUPMM_CDNA(...) ADD_CDNA(add_cdna, bf16, __VA_ARGS__) ADD_CDNA(add_cdna, f16, __VA_ARGS__)
#define GROUPMM_CDNA_FP8(...) ADD_CDNA(add_cdna_fp8, native_fp8, __VA_ARGS__)
#define ADD_SHORT(kind, is_tuned, type, rows, cols, steps, waves, blocks, rate) \
  add_short<SmallMGemm<type, rows, cols, steps, waves, blocks>>(                \
      table, kind #type "_small_m_" #rows "x" #cols, rate, is_tuned);
#define GROUPMM_SHORT(...)                         \
  ADD_SHORT("", true, bf16, __VA_ARGS__)           \
  ADD_SHORT("", true, f16, __VA_ARGS__)            \
  ADD_SHORT("fallback_", false, bf16, __VA_ARGS__) \
  ADD_SHORT("fallback_", false, f16, __VA_ARGS__)
#define GROUPMM_SHORT_F32(...) ADD_SHORT("fallback_", false, f32, __VA_ARGS__)
#define GROUPMM_GENERAL(type, rate) add_general<type>(table, rate);
#define GROUPMM_SPARSE(type, rate) \
  add<FallbackSparse<type>>(table, \
                            describe_sparse<type>("fallback_" #type "_sparse_128", 128, rate));
#define GROUPMM_FAMILY(list)   \
  std::vector<Listing> list(); \
  for (const Listing& listing : list()) add(table, listing);
#include "kernels.def"
  return table;
}

}  // namespace groupmm
