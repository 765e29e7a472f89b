// Validates a plan descriptor.
#pragma once

#include "kernels/common/problem.h"

namespace attn {

constexpr int32_t kMaxSplitKeys = 1 << 16;

Problem make_problem(const attn_plan_desc& desc);

// A descriptor that gives `problem`, with no default left but kernels and split settings.
attn_plan_desc describe(const Problem& problem);

}  // namespace attn
