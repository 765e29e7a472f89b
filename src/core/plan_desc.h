// Validates a plan descriptor.
#pragma once

#include "kernels/common/problem.h"

namespace attn {

Problem make_problem(const attn_plan_desc& desc);

}  // namespace attn
