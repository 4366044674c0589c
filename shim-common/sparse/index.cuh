// The pass that fills a layout's tables.
#pragma once

#include "experts/auxiliary.cuh"

namespace groupmm::sparse {

void index_blocks(const Job& job, const experts::Aux& sort);
void preload_indexing();

}  // namespace groupmm::sparse
