// What the threads of a block, and the blocks that share a list, need of each other.
#pragma once

#include "kernels/common/lane_sums.h"

namespace attn::select {

ATTN_DEVICE int thread() { return static_cast<int>(threadIdx.x); }
ATTN_DEVICE int warp() { return static_cast<int>(threadIdx.x / kLanes); }
ATTN_DEVICE int lane() { return thread() & (kLanes - 1); }

ATTN_DEVICE int lowest_bit(uint32_t bits) { return count_bits(~bits & (bits - 1)); }

// The lowest `count` of those that are set.
ATTN_DEVICE uint32_t first_bits(uint32_t bits, int32_t count) {
  if (count >= count_bits(bits)) return bits;
  uint32_t rest = bits;
  ATTN_ROLLED
  for (; count > 0; --count) rest &= rest - 1;
  return bits & ~rest;
}

// The blocks along a grid's y. Only sm_90 and later have more than one.
template <int kBlockCount, int kThreadCount>
struct Cluster {
  static constexpr int kBlocks = kBlockCount;
  static constexpr int kThreads = kThreadCount;
  static constexpr int kWarps = kThreads / kLanes;

  ATTN_DEVICE static int rank() { return kBlocks > 1 ? static_cast<int>(blockIdx.y) : 0; }

  // Orders what its blocks have done to their shared memory before what they do next.
  ATTN_DEVICE static void sync() {
    if constexpr (kBlocks == 1) return __syncthreads();
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    // The barrier's own fence would wait for global memory too.
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#endif
    arrive();
    wait();
  }

  // A barrier in two halves, which orders nothing.
  ATTN_DEVICE static void arrive() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    if (kBlocks > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
  }

  ATTN_DEVICE static void wait() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    if (kBlocks > 1) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
  }

  // What block `rank` has in its shared memory, where this one has `own`.
  ATTN_DEVICE static int32_t read(const int32_t& own, [[maybe_unused]] int rank) {
    const int32_t* theirs = &own;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    if (kBlocks > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(theirs) : "r"(rank));
#endif
    return *theirs;
  }
};

}  // namespace attn::select
