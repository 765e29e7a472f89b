// Validates the arguments of attn_schedule and attn_run against their plan.
#pragma once

#include "kernels/common/params.h"
#include "src/ops/cache/cache.h"

namespace attn {

ScheduleParams schedule_params(Buffers& buffers, const Problem& problem, const Workspace& workspace,
                               const attn_batch& batch);

// Those of a run. Either may be absent.
struct Caches {
  const Cache* first;
  const Cache* extra;
};

RunParams run_params(Buffers& buffers, const Problem& problem, const Workspace& workspace,
                     const Caches& caches, const attn_run_args& args);

}  // namespace attn
