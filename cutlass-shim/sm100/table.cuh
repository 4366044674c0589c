// What CUTLASS's grouped kernels read: each group's shape, and its operands' addresses and leading
// dimensions.
#pragma once

#include <cute/layout.hpp>

#include "setup.cuh"

namespace groupmm::sm100 {

// Arrays in the workspace.
struct GroupTable {
  struct Arrays {
    void** data;
    int64_t* leading_dimensions;
  };

  cute::Shape<int, int, int>* shapes;
  Arrays a, b, d;

  // A multiple of GMM_WORKSPACE_ALIGNMENT.
  static size_t bytes(size_t groups);
};

// Queues a launch that writes the table at `memory`. D is f32, or else has 16 bits.
//
// CUTLASS's kernels hang or store stale accumulators when K is 0. So such a group, and the tail,
// gets M = 0 in the table, and this launch writes its zeros.
GroupTable fill_table(const Job& job, char* memory, bool writes_f32);

void preload_table();

}  // namespace groupmm::sm100
