// The portable kernel's rows of the registry of the gated delta rule.
#pragma once

#include "kernels/recur/kernel.h"

namespace attn::recur {

extern const RecurKernel kPortableKernel;

// The same source, compiled for AMD into the HIP module.
extern const RecurKernel kHipKernel;
extern const RecurKernel kPortableChunks;
extern const RecurKernel kHipChunks;

}  // namespace attn::recur
