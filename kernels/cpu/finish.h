// The last step of a run on the CPU.
#pragma once

#include "kernels/common/params.h"
#include "kernels/cpu/thread_pool.h"

namespace attn::cpu {

// Merges split work, fills padding rows, and reports a schedule that the run could not follow.
void finish(const RunParams& params, ThreadPool& pool);

}  // namespace attn::cpu
