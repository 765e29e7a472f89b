// Warms the constant cache with a kernel's parameters, which are new to it at every launch.
#pragma once

#include "kernels/common/lanes.h"

namespace attn {

// A warp waits for its first read of each line. Here the warps share the lines out, so that those
// waits overlap.
template <int kWarps>
class ParameterWarmer {
 public:
  // The block's first kWarps warps call it, on an object in shared memory.
  template <class Params>
  ATTN_DEVICE void warm(const Params& params) {
    constexpr unsigned kLineWords = 16;
    constexpr unsigned kWords = sizeof(Params) / 4;
    const unsigned warp = threadIdx.x / kLanes;
    const auto* words = reinterpret_cast<const int32_t*>(&params);
    int32_t mixed = 0;
#pragma unroll
    for (unsigned first = 0; first < kWords; first += kWarps * kLineWords) {
      mixed ^= words[lesser(first + warp * kLineWords, kWords - 1)];
    }
    unread_[warp] = mixed;
  }

 private:
  volatile int32_t unread_[kWarps];  // Keeps the reads from being dropped.
};

}  // namespace attn
