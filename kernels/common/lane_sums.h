// Sums over the lanes of a warp, and over the threads of a block. All must take part.
#pragma once

#include "kernels/common/lanes.h"

namespace attn {

ATTN_DEVICE uint32_t largest_over_lanes(uint32_t x) {
#ifdef __CUDA_ARCH__
  return __reduce_max_sync(~0U, x);
#else
  for (int other = 1; other < kLanes; other *= 2) x = greater(x, from_lane_xor(x, other));
  return x;
#endif
}

ATTN_DEVICE int32_t sum_over_lanes(int32_t x) {
#ifdef __CUDA_ARCH__
  return __reduce_add_sync(~0U, x);
#else
  for (int other = 1; other < kLanes; other *= 2) x += from_lane_xor(x, other);
  return x;
#endif
}

// Over the lanes up to this one.
ATTN_DEVICE int32_t sum_through_lane(int32_t x) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
#ifdef __CUDA_ARCH__
    asm volatile(
        "{ .reg .pred p; .reg .b32 y; shfl.sync.up.b32 y|p, %0, %1, 0, -1; @p add.s32 %0, %0, y; }"
        : "+r"(x)
        : "r"(step));
#else
    const auto lane = static_cast<int>(threadIdx.x % kLanes);
    const int32_t lower = from_lane(x, (lane - step) & (kLanes - 1));
    x += lane >= step ? lower : 0;
#endif
  }
  return x;
}

struct RunningSum {
  int32_t before;  // Over the threads before this one.
  int32_t total;
};

template <int kWarps>
ATTN_DEVICE RunningSum running_sum(int32_t x, int32_t (&warp_sums)[kLanes]) {
  const auto lane = static_cast<int>(threadIdx.x % kLanes);
  const auto warp = static_cast<int>(threadIdx.x / kLanes);
  const int32_t in_warp = sum_through_lane(x);
  __syncthreads();  // The last sums have been read.
  if (lane == kLanes - 1) warp_sums[warp] = in_warp;
  __syncthreads();  // These have been written.
  const int32_t own = lane < kWarps ? warp_sums[lane] : 0;
  return {sum_over_lanes(lane < warp ? own : 0) + in_warp - x, sum_over_lanes(own)};
}

}  // namespace attn
