// The entry points of attn_select's portable kernels. Failures throw attn::Error.
#pragma once

#include "kernels/select/params.h"

namespace attn::select {

constexpr int kScoreThreads = 128;

// Loading a kernel lets its first launch be captured.
void load_schedule();
void launch_schedule(const ScheduleParams& params, void* stream);

void load_score();
void launch_score(const RunParams& params, void* stream);

void load_keep_best();
void launch_keep_best(const RunParams& params, void* stream);

}  // namespace attn::select
