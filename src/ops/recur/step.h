// Checks the arguments of a step's calls, and turns them into the kernels' parameters.
#pragma once

#include "src/ops/recur/state.h"

namespace attn::recur {

ScheduleParams schedule_params(Buffers& buffers, const Problem& problem, const Workspace& workspace,
                               const attn_batch& batch);

// `draft_state` is optional, and stands in for that of `args`.
RunParams run_params(Buffers& buffers, const Problem& problem, const Workspace& workspace,
                     const State& state, const State* draft_state, const attn_recur_args& args);

}  // namespace attn::recur
