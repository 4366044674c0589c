// The auxiliary kernels of a layer's adapters.
#pragma once

#include "job.h"

namespace groupmm::experts {

template <class T>
struct Converter {
  static void launch(const Job& job, const gmm_convert& given);
  static void preload();
};

void find_adapters(const Job& job, const gmm_adapter_ids& given);
void preload_find_adapters();

}  // namespace groupmm::experts
