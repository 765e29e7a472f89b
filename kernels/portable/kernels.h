// The portable kernels' rows of the kernel registry.
#pragma once

#include "src/core/kernel.h"

namespace attn {

extern const Kernel kPortableDecode;
extern const Kernel kPortablePrefill;

// The same source, compiled for AMD into the HIP module.
extern const Kernel kMfmaDecode;
extern const Kernel kMfmaPrefill;

}  // namespace attn
