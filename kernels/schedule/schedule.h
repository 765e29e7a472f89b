// The entry points of attn_schedule and of the last launch of attn_run.
#pragma once

#include "kernels/common/params.h"

namespace attn {

// The CPU backend runs the very code of the GPU kernel.
void schedule_on_host(const ScheduleParams& params);

void launch_schedule(const ScheduleParams& params, void* stream);
void launch_finish(const RunParams& params, void* stream);

// Loads both kernels, so that their first launch may be captured.
void load_schedule_kernels();
void load_finish_kernel();

}  // namespace attn
