// Copies a tensor between any strides and alignments: an operand that is repacked, an adapter's
// factor, or the rare N-D operand whose outer dimensions have no single stride.
#pragma once

#include "job.h"

namespace groupmm {

// A null `from` stands for zeros.
void copy_strided(const gmm_strided_copy& copy, Stream stream);
// The same as one of a chain of launches, on no more SMs than the job may have.
void copy_strided(const gmm_strided_copy& copy, const Job& job);
void preload_copy();

}  // namespace groupmm
