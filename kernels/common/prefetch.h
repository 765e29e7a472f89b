// Brings a line of memory into a GPU's L2, or drops it from there.
#pragma once

#include "kernels/common/hd.h"

namespace attn {

// L2 is where writes meet, so this is safe even while the prior kernel may still write there.
ATTN_HD void prefetch_line([[maybe_unused]] const void* address,
                           [[maybe_unused]] bool wanted = true) {
#ifdef __CUDA_ARCH__
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address),
               "r"(wanted ? 1 : 0));
#endif
}

// The 128 aligned bytes may then hold anything.
ATTN_HD void discard_line([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(address) : "memory");
#endif
}

}  // namespace attn
