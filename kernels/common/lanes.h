// Exchanges within groups of 32 lanes, on CUDA and HIP. All 32 must take part.
#pragma once

#include "kernels/common/hd.h"

namespace attn {

constexpr int kLanes = 32;

template <class T>
ATTN_DEVICE T from_lane(T value, int lane) {
#ifdef __HIPCC__
  return __shfl(value, lane, kLanes);
#else
  return __shfl_sync(0xFFFFFFFFU, value, lane);
#endif
}

template <class T>
ATTN_DEVICE T* from_lane(T* pointer, int lane) {
  return reinterpret_cast<T*>(from_lane(reinterpret_cast<unsigned long long>(pointer), lane));
}

template <class T>
ATTN_DEVICE T from_lane_xor(T value, int mask) {
#ifdef __HIPCC__
  return __shfl_xor(value, mask, kLanes);
#else
  return __shfl_xor_sync(0xFFFFFFFFU, value, mask);
#endif
}

ATTN_DEVICE int count_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// Orders the lanes' accesses to memory. On AMD they run in step.
ATTN_DEVICE void sync_lanes() {
#ifdef __CUDA_ARCH__
  __syncwarp();
#endif
}

}  // namespace attn
