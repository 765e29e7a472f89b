// Programmatic dependent launch, on sm_90 and later: a kernel may start while the one before it in
// the stream still runs.
//
// Every libattn kernel waits in at least one block before it ends, so that "the prior kernel is
// done" implies that all earlier ones are. Before its wait a kernel may read only the schedule, the
// batch's mask arrays and the page table: attn_schedule never lets its successor start early.
#pragma once

#include "kernels/common/hd.h"

namespace attn {

// Returns when the prior kernel has ended and its writes are visible.
ATTN_DEVICE void wait_for_prior_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or ended.
ATTN_DEVICE void allow_next_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace attn
