// Records one call and its batch in a file.
#pragma once

#include "src/ops/attention/plan.h"
#include "src/ops/recur/plan.h"
#include "src/ops/select/plan.h"

namespace attn {

void capture(const AttentionPlan& plan, const Caches& caches, const attn_batch& batch,
             const attn_run_args& args, const attn_capture_desc& desc, void* stream);
void capture(const select::SelectPlan& plan, const Cache& cache, const attn_batch& batch,
             const attn_select_args& args, const attn_capture_desc& desc, void* stream);

// This one also makes the call.
void capture(const recur::RecurPlan& plan, const recur::State& state,
             const recur::State* draft_state, const attn_batch& batch, const attn_recur_args& args,
             const attn_capture_desc& desc, void* stream);

}  // namespace attn
