// Programmatic dependent launch, on sm_90 and later: a kernel may start while the one before it in
// the stream still runs.
//
// Until it has waited, a kernel trusts only the schedule and the batch's mask arrays, since
// attn_schedule never lets its successor start early. It may prefetch anything, and writes nothing.
// Every kernel waits in at least one block before it ends, so "the prior kernel is done" implies
// that all earlier ones are.
//
// Prefill must run beside decode, and so cannot wait for it. Instead, where prefill has work, a
// block of decode waits before it allows the next kernel. So when prefill starts, all that came
// before the run is done, and it needs no wait until its end. Where prefill leads, it waits like
// any other kernel.
#pragma once

#include "kernels/common/prefetch.h"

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
