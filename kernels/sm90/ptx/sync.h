// Barriers, fences and register budgets.
#pragma once

#include "kernels/common/lanes.h"
#include "kernels/common/ptx.h"

namespace attn::sm90 {

constexpr int kWarpgroup = 4 * kLanes;
constexpr unsigned kAllLanes = 0xFFFFFFFFU;

// Settled, or the compiler would hoist all that follows from it out of every loop, and then spill
// it.
ATTN_DEVICE int thread_id() {
  unsigned thread = threadIdx.x;
  settle(thread);
  __builtin_assume(thread < 1024);
  return static_cast<int>(thread);
}

ATTN_DEVICE int lane_id() { return thread_id() & (kLanes - 1); }

// Tells the compiler that all lanes hold the same value, so that it may use uniform registers.
ATTN_DEVICE int uniform(int value) { return from_lane(value, 0); }

ATTN_DEVICE int warp_id() { return uniform(static_cast<int>(threadIdx.x / kLanes)); }

// True in one lane. Unlike a test of the lane's number, it lets ptxas issue TMA without a loop.
ATTN_DEVICE bool elect_one() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen != 0;
}

// An mbarrier in shared memory. A phase ends when its arrivals and its expected bytes have come.
class Barrier {
 public:
  ATTN_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  ATTN_DEVICE void invalidate() {
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  ATTN_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrivals for the whole warp, after all that its lanes have done.
  ATTN_DEVICE void arrive_as_warp(int arrivals = 1) {
    __syncwarp();
    if (lane_id() < arrivals) arrive();
  }

  // Arrives when this thread's earlier cp.async copies have landed.
  ATTN_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // Keeps the phase open until they have landed, and counts as no arrival.
  ATTN_DEVICE void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  ATTN_DEVICE void expect_bytes(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  ATTN_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Returns when the phase of this parity has ended.
  ATTN_DEVICE void wait(uint32_t parity) {
#ifndef NDEBUG
    const long long start = clock64();
    while (!try_wait(parity)) {
      if (clock64() - start > 4'000'000'000) __trap();
    }
#else
    while (!try_wait(parity)) {
    }
#endif
  }

  ATTN_DEVICE uint32_t address() const { return shared_address(&word_); }

 private:
  ATTN_DEVICE bool try_wait(uint32_t parity) {
    uint32_t done;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        "  selp.b32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done != 0;
  }

  uint64_t word_;
};

// One of the block's numbered barriers. Number 0 is __syncthreads.
ATTN_DEVICE void sync_named(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

ATTN_DEVICE void arrive_named(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// sync_named, which also tells whether any of the threads says yes.
ATTN_DEVICE bool vote_named(int number, int threads, bool yes) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(number), "r"(threads), "r"(yes ? 1 : 0)
      : "memory");
  return any != 0;
}

// Orders ordinary accesses to shared memory before later ones by wgmma or TMA.
ATTN_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Keeps the compiler from moving accesses to these registers across this point.
template <int kValues>
ATTN_DEVICE void pin(float (&values)[kValues]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kSteps>
ATTN_DEVICE void pin(uint32_t (&operands)[kSteps][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kSteps; ++i) asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
}

// A whole warpgroup gives registers back to its block, or takes those that others gave.
template <int kRegisters>
ATTN_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
ATTN_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace attn::sm90
