// What CUTLASS's grouped kernels read: for each group a shape, and each operand's address and
// stride.
#pragma once

#include <cute/layout.hpp>

#include "setup.cuh"

namespace groupmm::sm100 {

// Arrays in the workspace.
struct GroupTable {
  struct Column {
    void** data;
    int64_t* line_strides;
  };

  cute::Shape<int, int, int>* shapes;
  Column a, b, d;

  // A multiple of GMM_WORKSPACE_ALIGNMENT.
  static size_t bytes(size_t groups);
};

// Queues a launch that writes the table at `memory`.
//
// CUTLASS's kernels hang or store stale sums at zero depth. So such a group, and the tail, gets no
// rows in the table, and this launch writes its zeros.
GroupTable fill_table(const Job& job, char* memory);

void preload_table();

}  // namespace groupmm::sm100
