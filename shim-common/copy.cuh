// Packs and unpacks the rare N-D operand whose outer dimensions have no single stride.
#pragma once

#include "runtime.h"

namespace groupmm {

void copy_strided(const gmm_strided_copy& copy, Stream stream);
void preload_copy();

}  // namespace groupmm
