// The auxiliary kernels that fill a sparse layout's tables.
#pragma once

#include "experts/auxiliary.cuh"

namespace groupmm::sparse {

void index_blocks(const Job& job, const gmm_index& index);
void preload_indexing();

}  // namespace groupmm::sparse
