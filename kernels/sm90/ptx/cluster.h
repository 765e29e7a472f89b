// A block's dealings with the other block of its cluster of two.
#pragma once

#include "kernels/sm90/ptx/sync.h"

namespace attn::sm90 {

// Where the other block has what this one has at `address` of its shared memory.
ATTN_DEVICE uint32_t in_other_block(uint32_t address) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(~blockIdx.x % 2));
  return mapped;
}

// All threads of both blocks call it, before either uses a barrier of the other.
ATTN_DEVICE void publish_barriers_to_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;"
      "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
          : "memory");
}

ATTN_DEVICE void arrive_in_other_block(Barrier& barrier) {
  asm volatile(
      "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_other_block(barrier.address()))
      : "memory");
}

// These store in the other block, and count their bytes on a barrier there.
ATTN_DEVICE void send(uint32_t target, int32_t word, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          target),
      "r"(word), "r"(barrier)
      : "memory");
}

ATTN_DEVICE void send(uint32_t target, float4 values, uint32_t barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
      " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(target),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(barrier)
      : "memory");
}

}  // namespace attn::sm90
