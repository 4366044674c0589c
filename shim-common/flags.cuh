// The flags with which kernels report bad values in a caller's tables. A kernel sets one to 1.
#pragma once

#include "runtime.h"

namespace groupmm {

// For offsets, sizes and block indices, in the current context. It lies in mapped host memory, so
// that a later call can read it without a wait.
unsigned* bad_offsets_flag(int device);

// For the ids, ranks and addresses of adapters. It lies on the device.
unsigned* bad_adapters_flag();

// Whether finished work had bad offsets that no earlier poll has reported. While the queue's stream
// is being captured, it reports nothing. It never waits, and needs no current context.
bool poll_bad_offsets(gmm_queue queue);

// Waits for the device, then reads and clears both flags, polled or not.
bool take_flags(int device);

}  // namespace groupmm
