// Asynchronous copies from global to shared memory, prefetches, and hints to L2.
#pragma once

#include <cuda.h>

#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/ptx/sync.h"

namespace attn::sm90 {

constexpr int kLine = 128;  // Bytes in a line of L2.

// copy_chunk in fewer instructions.
ATTN_DEVICE void copy_or_clear(uint32_t target, const void* source, bool real) {
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
          target),
      "l"(source), "r"(real ? 1 : 0)
      : "memory");
}

// An L2 policy for data that is read once, so that it does not push out what is read again.
ATTN_DEVICE uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// copy_chunk for such data. If `target` is a sum with a warp-uniform term, ptxas 13.0 emits an
// illegal instruction; tests/sass/check.sh looks for it.
ATTN_DEVICE void stream_chunk(uint32_t target, const void* source, bool real) {
  asm volatile(
      "{ .reg .pred p; setp.eq.b32 p, %2, 0;"
      "  cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }" ::"r"(target),
      "l"(source), "r"(real ? 1 : 0), "l"(evict_first_policy())
      : "memory");
}

ATTN_DEVICE void stream_or_copy(uint32_t target, const void* source, bool real, bool read_once) {
  if (read_once) {
    stream_chunk(target, source, real);
  } else {
    copy_or_clear(target, source, real);
  }
}

// A store that L2 evicts first.
ATTN_DEVICE void store_streaming(void* target, uint2 words) {
  asm("st.global.cs.v2.u32 [%0], {%1, %2};" ::"l"(target), "r"(words.x), "r"(words.y) : "memory");
}

// Does nothing unless `wanted`, without a branch.
template <int kBytes>
ATTN_DEVICE void copy_word(void* target, const void* source, bool wanted) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.ca.shared.global [%0], [%1], %2; }" ::"r"(
          shared_address(target)),
      "l"(source), "n"(kBytes), "r"(wanted ? 1 : 0)
      : "memory");
}

// Closes a group of this thread's cp.async copies.
ATTN_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most the last kPending such groups are still on their way.
template <int kPending>
ATTN_DEVICE void wait_for_commits() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Waits for all of this thread's cp.async copies.
ATTN_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

ATTN_DEVICE void prefetch_row(const char* row, int bytes) {
#pragma unroll 1
  for (int offset = 0; offset < bytes; offset += kLine) prefetch_line(row + offset);
}

// Copies the box at these coordinates by TMA, and counts its bytes on `barrier`. What lies outside
// the tensor arrives as zeros.
ATTN_DEVICE void copy_box(uint32_t target, const CUtensorMap& map, Barrier& barrier,
                          const int (&at)[3]) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(target),
      "l"(&map), "r"(barrier.address()), "r"(at[0]), "r"(at[1]), "r"(at[2])
      : "memory");
}

ATTN_DEVICE void copy_box(uint32_t target, const CUtensorMap& map, Barrier& barrier,
                          const int (&at)[4], bool read_once) {
  if (read_once) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(target),
        "l"(&map), "r"(barrier.address()), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
        "l"(evict_first_policy())
        : "memory");
    return;
  }
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(target),
      "l"(&map), "r"(barrier.address()), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3])
      : "memory");
}

constexpr uint16_t kBothBlocks = 0b11;

// To the same place in both blocks of a cluster. Each counts the bytes on its own `barrier`.
ATTN_DEVICE void copy_box_to_both(uint32_t target, const CUtensorMap& map, Barrier& barrier,
                                  const int (&at)[4]) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(target),
      "l"(&map), "r"(barrier.address()), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
      "h"(kBothBlocks)
      : "memory");
}

// TMA also copies runs of whole chunks, which need no map.
ATTN_DEVICE void copy_run(void* target, const void* source, int bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(barrier.address())
      : "memory");
}

ATTN_DEVICE void store_run(void* target, const void* source, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(target),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

// Returns when this thread's store_run calls have read their shared memory.
ATTN_DEVICE void wait_for_stored_runs() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

ATTN_DEVICE void prefetch_box(const CUtensorMap& map, const int (&at)[4]) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]));
}

ATTN_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace attn::sm90
