// What the threads of a block, and the blocks that share a list, need of each other.
#pragma once

#include "kernels/common/lanes.h"

namespace attn::select {

ATTN_DEVICE int thread() { return static_cast<int>(threadIdx.x); }
ATTN_DEVICE int threads() { return static_cast<int>(blockDim.x); }
ATTN_DEVICE int lane() { return thread() & (kLanes - 1); }

ATTN_DEVICE int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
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
    const int32_t lower = from_lane(x, (lane() - step) & (kLanes - 1));
    x += lane() >= step ? lower : 0;
  }
  return x;
}

struct RunningSum {
  int32_t before;  // Over the threads before this one.
  int32_t total;
};

ATTN_DEVICE RunningSum running_sum(int32_t x, int32_t (&warp_sums)[kLanes]) {
  const int warp = thread() / kLanes;
  const int32_t in_warp = sum_through_lane(x);
  __syncthreads();  // The last sums have been read.
  if (lane() == kLanes - 1) warp_sums[warp] = in_warp;
  __syncthreads();
  const int32_t own = lane() * kLanes < threads() ? warp_sums[lane()] : 0;
  return {sum_over_lanes(lane() < warp ? own : 0) + in_warp - x, sum_over_lanes(own)};
}

// The blocks along a grid's y. Only sm_90 and later have more than one.
struct Cluster {
  static constexpr int kMostBlocks = 8;

  ATTN_DEVICE static int size() { return static_cast<int>(gridDim.y); }
  ATTN_DEVICE static int rank() { return static_cast<int>(blockIdx.y); }

  // Orders what its blocks have done to shared memory before what they do next.
  ATTN_DEVICE static void sync() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    if (size() > 1) {
      asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
      return;
    }
#endif
    __syncthreads();
  }

  // That block's copy of an object in shared memory.
  template <class T>
  ATTN_DEVICE static const T* in_block(const T* own, [[maybe_unused]] int rank) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
#endif
    return own;
  }
};

}  // namespace attn::select
