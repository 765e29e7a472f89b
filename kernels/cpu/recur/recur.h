// The gated delta rule on the CPU.
#pragma once

#include "kernels/recur/kernel.h"

namespace attn::recur {

extern const RecurKernel kCpuKernel;

void schedule_on_host(const ScheduleParams& params, ThreadPool& pool);

}  // namespace attn::recur
