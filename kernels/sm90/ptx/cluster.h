// A block's dealings with the others of its cluster.
#pragma once

#include "kernels/sm90/ptx/sync.h"

namespace attn::sm90 {

// Where that block has what this one has at `address` of its shared memory.
ATTN_DEVICE uint32_t in_block(uint32_t rank, uint32_t address) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Of a pair.
ATTN_DEVICE uint32_t other_block() { return ~blockIdx.x % 2; }
ATTN_DEVICE uint32_t in_other_block(uint32_t address) { return in_block(other_block(), address); }

// All threads of the cluster call it, before any uses a barrier of another block.
ATTN_DEVICE void publish_barriers_to_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;"
      "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
          : "memory");
}

// All threads of the cluster call it last, so that no block ends while another needs its memory.
ATTN_DEVICE void leave_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// On a barrier of any block. It does nothing unless `wanted`, without a branch.
ATTN_DEVICE void arrive_at(uint32_t barrier, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
          "r"(barrier),
      "r"(wanted ? 1 : 0)
      : "memory");
}

ATTN_DEVICE void arrive_in_other_block(Barrier& barrier) {
  asm volatile(
      "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_other_block(barrier.address()))
      : "memory");
}

// Copies an object to the same place in another block, and arrives on a barrier there when it has.
ATTN_DEVICE void copy_to_block(uint32_t rank, const void* object, int bytes, Barrier& barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%3], %2;"
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(in_block(rank, shared_address(object))),
      "r"(shared_address(object)), "r"(bytes), "r"(in_block(rank, barrier.address()))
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
