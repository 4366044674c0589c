// How a family of kernels enters the shim's table. docs/kernels.md has an example.
#pragma once

#include <string>
#include <vector>

#include "fp8.cuh"
#include "setup.cuh"

namespace groupmm {

// Only these types have a dtype, so any other fails to compile.
template <class T>
struct Element;

#define GROUPMM_ELEMENT(type, dtype, name)     \
  template <>                                  \
  struct Element<type> {                       \
    static constexpr gmm_dtype kDtype = dtype; \
    static constexpr const char* kName = name; \
  };
GROUPMM_ELEMENT(bf16, GMM_BF16, "bf16")
GROUPMM_ELEMENT(f16, GMM_F16, "f16")
GROUPMM_ELEMENT(f32, GMM_F32, "f32")
GROUPMM_ELEMENT(e4m3, GMM_E4M3, "e4m3")
GROUPMM_ELEMENT(e4m3_fnuz, GMM_E4M3_FNUZ, "e4m3fnuz")
#undef GROUPMM_ELEMENT

template <class T>
constexpr gmm_dtype kDtypeOf = Element<T>::kDtype;

// A set of types, as in `gmm_kernel.outputs`.
template <class... T>
constexpr uint32_t kDtypeSet = ((1u << kDtypeOf<T>) | ...);

// Device code picks among the types in `known` without a check, so the host makes it.
inline void expect_dtype(gmm_dtype dtype, uint32_t known, const char* what) {
  if (known >> dtype & 1) return;
  throw std::invalid_argument("no kernel takes dtype " + std::to_string(dtype) + " for " + what);
}

// The parts of a kernel's name, such as "bf16" and "128x256x64".
template <class T>
std::string name_of() {
  return Element<T>::kName;
}
std::string name_of(gmm_shape tile);

// A new feature must not join these sets, or kernels that predate it would claim it.
constexpr uint32_t kAllForms =
    GMM_TAKES_RAGGED_ROWS | GMM_TAKES_RAGGED_K | GMM_TAKES_BATCHED | GMM_TAKES_LIST;
constexpr uint32_t kLinearEpilogue = GMM_TAKES_ALPHA | GMM_TAKES_BIAS | GMM_TAKES_ACCUMULATE;

// One instance of a family: what the core reads, and the host code behind it. The table fills in
// the descriptor's name, formats, architecture and support label.
struct Kernel : gmm_kernel {
  std::string full_name;
  std::vector<gmm_format_pair> inputs;
  void (*launch)(const Job&);
  void (*preload)();  // loads every `__global__` function that `launch` may use
  size_t (*workspace_bytes)(const gmm_launch&) = Setup::workspace_bytes;
};

// A persistent GEMM of unscaled `Input`, on one SM for each tile. It has no outputs or features
// yet.
template <class Input>
Kernel describe_gemm(std::string name, gmm_shape tile, unsigned macs_per_cycle) {
  Kernel kernel{};
  kernel.full_name = std::move(name);
  kernel.operation = GMM_GEMM;
  kernel.inputs = {{{kDtypeOf<Input>}, {kDtypeOf<Input>}}};
  kernel.tile = tile;
  kernel.macs_per_cycle = macs_per_cycle;
  kernel.schedule = GMM_PERSISTENT;
  kernel.row_overhead = 88;  // for the weights that a tile loads
  kernel.sms_per_tile = 1;
  return kernel;
}

struct Family {
  // The table is sorted by this, and of two kernels with the same estimate the earlier one wins.
  int order;
  // The support label: the architectures on which the family has passed the conformance suite. On
  // any other it is only compiled, and must pass a self-test before its first use.
  unsigned run_on_hardware[4], interpreted[4];
  // Called once for each architecture that the file is built for.
  std::vector<Kernel> (*kernels)(unsigned architecture);
};

// The devices that run the code of one architecture, as in `gmm_kernel`.
struct Devices {
  const char* architecture;
  unsigned first, last, excluded;
};

// The build defines this for each file.
constexpr Devices kBuiltFor[] = {GROUPMM_DEVICES};

// A file defines one of these at namespace scope, which adds its family as the shim is loaded.
struct Registration {
  explicit Registration(const Family& family, const Devices* devices = kBuiltFor,
                        size_t device_count = std::size(kBuiltFor)) noexcept;

  Family family;
  const Devices *devices, *devices_end;
  const Registration* next;
};

// It has an entry for each kernel and architecture, and is never destroyed: other threads may still
// launch while the process exits.
struct KernelTable {
  std::vector<Kernel> kernels;
  std::vector<gmm_kernel> descriptors;
};

const KernelTable& kernel_table();

}  // namespace groupmm
