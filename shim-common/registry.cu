#include "registry.cuh"

#include <algorithm>
#include <map>
#include <utility>

namespace groupmm {
namespace {

// A linked list, since nothing may allocate or throw while the shim is loaded.
const Registration* registrations = nullptr;

gmm_support support_of(const Family& family, unsigned architecture) {
  const auto names = [&](const auto& list) {
    return std::find(std::begin(list), std::end(list), architecture) != std::end(list);
  };
  if (names(family.run_on_hardware)) return GMM_RUN_ON_HARDWARE;
  return names(family.interpreted) ? GMM_INTERPRETED : GMM_ONLY_COMPILED;
}

std::vector<Kernel> kernels_of(const Registration& file) {
  std::vector<Kernel> kernels;
  for (const Devices* devices = file.devices; devices != file.devices_end; ++devices) {
    for (Kernel& kernel : file.family.kernels(devices->first)) {
      kernel.architecture = devices->architecture;
      kernel.first_architecture_id = devices->first;
      kernel.last_architecture_id = devices->last;
      kernel.excluded_architecture_id = devices->excluded;
      kernel.support = support_of(file.family, devices->first);
      kernels.push_back(std::move(kernel));
    }
  }
  return kernels;
}

KernelTable* make_table() {
  // Files of one order go by their first kernel's name, so that the linker has no say.
  std::map<std::pair<int, std::string>, std::vector<Kernel>> files;
  for (const Registration* file = registrations; file; file = file->next) {
    const std::vector<Kernel> kernels = kernels_of(*file);
    if (kernels.empty()) continue;
    std::vector<Kernel>& place = files[{file->family.order, kernels[0].full_name}];
    place.insert(place.end(), kernels.begin(), kernels.end());
  }
  auto* table = new KernelTable;
  for (const auto& [key, kernels] : files) {
    table->kernels.insert(table->kernels.end(), kernels.begin(), kernels.end());
  }
  for (Kernel& kernel : table->kernels) {
    kernel.name = kernel.full_name.c_str();
    kernel.formats = kernel.inputs.data();
    kernel.format_count = kernel.inputs.size();
    table->descriptors.push_back(kernel);
  }
  return table;
}

}  // namespace

std::string name_of(gmm_shape tile) {
  return std::to_string(tile.m) + "x" + std::to_string(tile.n) + "x" + std::to_string(tile.k);
}

Registration::Registration(const Family& family, const Devices* devices,
                           size_t device_count) noexcept
    : family(family),
      devices(devices),
      devices_end(devices + device_count),
      next(std::exchange(registrations, this)) {}

const KernelTable& kernel_table() {
  static const KernelTable& table = *make_table();
  return table;
}

}  // namespace groupmm
