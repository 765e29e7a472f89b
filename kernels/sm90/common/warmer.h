// Warms the constant cache with a kernel's parameters, which are new to it at every launch.
#pragma once

#include "kernels/common/lanes.h"

namespace attn::sm90 {

// Each first read of a line takes as long as a trip to L2. Here each warp reads one, so they
// overlap.
class ParameterWarmer {
 public:
  // All threads of a block of at most 16 warps call it, on an object in shared memory.
  template <class Params>
  ATTN_DEVICE void warm(const Params& params) {
    constexpr unsigned kLineWords = 16;
    constexpr unsigned kLastWord = sizeof(Params) / 4 - 1;
    const unsigned warp = threadIdx.x / kLanes;
    const auto* words = reinterpret_cast<const int32_t*>(&params);
    const int32_t word = words[lesser(warp * kLineWords, kLastWord)];
    if (threadIdx.x % kLanes == 0) unread_[warp] = word;
  }

 private:
  volatile int32_t unread_[16];  // Keeps the reads from being dropped.
};

}  // namespace attn::sm90
