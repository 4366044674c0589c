#include "modules.h"

#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace groupmm {
namespace {

struct Symbol {
  const void* host_address;
  const char* name;
};

// What the compiler made of one source file: an offload bundle, with code for each architecture.
struct Unit {
  const char* bundle;
  std::vector<Symbol> kernels, variables;
};

// Filled while the shim loads. Like all else here, it is never destroyed.
std::list<Unit>& units() {
  static auto& all = *new std::list<Unit>;
  return all;
}

// A bundle is its magic and a count of entries. Each is an offset, a size, and a name that
// follows its length.
std::string_view code_object(const char* bundle, std::string_view architecture) {
  constexpr std::string_view kMagic = "__CLANG_OFFLOAD_BUNDLE__";
  const char* next = bundle + kMagic.size();
  const auto number = [&] {
    uint64_t value;
    std::memcpy(&value, std::exchange(next, next + sizeof value), sizeof value);
    return value;
  };
  if (std::string_view(bundle, kMagic.size()) != kMagic) {
    throw std::runtime_error("the compiler did not store this build's code as a plain bundle");
  }
  for (uint64_t left = number(); left > 0; --left) {
    const uint64_t offset = number(), size = number(), name_size = number();
    const std::string_view name(std::exchange(next, next + name_size), name_size);
    if (name.ends_with(architecture)) return {bundle + offset, size};
  }
  throw std::runtime_error("this build has no code for " + std::string(architecture));
}

struct Loaded {
  size_t units = 0;
  std::unordered_map<const void*, void*> symbols;
};

void load(const Unit& unit, int device, Loaded& loaded) {
  // The runtime keeps the image's address, so the copy is never freed. Given an address inside the
  // shim, HIP 6.0 to 6.2 would reopen the shim's file.
  const auto* image =
      new std::string(code_object(unit.bundle, describe_device(device).architecture));
  hipModule_t module;
  check(hipModuleLoadData(&module, image->data()), "loading the kernels");
  for (const auto [address, name] : unit.kernels) {
    hipFunction_t function;
    check(hipModuleGetFunction(&function, module, name), "finding a kernel");
    loaded.symbols[address] = function;
  }
  for (const auto [address, name] : unit.variables) {
    size_t bytes;
    check(hipModuleGetGlobal(&loaded.symbols[address], &bytes, module, name), "finding a variable");
  }
}

void* find(const void* host_address) {
  static auto& mutex = *new std::mutex;
  static auto& devices = *new std::map<uint64_t, Loaded>;
  const uint64_t device = current_context_id();
  const std::lock_guard lock(mutex);
  // After a failure, such as running out of memory, the next call resumes at the unit that failed.
  Loaded& loaded = devices[device];
  for (; loaded.units < units().size(); ++loaded.units) {
    load(*std::next(units().begin(), loaded.units), device, loaded);
  }
  return loaded.symbols.at(host_address);
}

}  // namespace

hipFunction_t find_kernel(const void* kernel) { return static_cast<hipFunction_t>(find(kernel)); }

void* find_variable(const void* variable) { return find(variable); }

}  // namespace groupmm

// The compiler calls these in place of the runtime's. They leave out the parameters that come last.
extern "C" {

struct FatBinary {
  uint32_t magic, version;
  const char* bundle;
};

groupmm::Unit* __hipRegisterFatBinary(const FatBinary* binary) {
  return &groupmm::units().emplace_back(groupmm::Unit{binary->bundle});
}

void __hipRegisterFunction(groupmm::Unit* unit, const void* kernel, const char*, const char* name) {
  unit->kernels.push_back({kernel, name});
}

void __hipRegisterVar(groupmm::Unit* unit, const void* variable, const char*, const char* name) {
  unit->variables.push_back({variable, name});
}

void __hipUnregisterFatBinary(groupmm::Unit*) {}

// Only `<<<...>>>` reaches these two, and the shim launches through `enqueue`.
hipError_t __hipPopCallConfiguration(dim3*, dim3*, size_t*, hipStream_t*) {
  return hipErrorNotSupported;
}

hipError_t hipLaunchKernel(const void*, dim3, dim3, void**, size_t, hipStream_t) {
  return hipErrorNotSupported;
}
}
