// Reads the arguments of attn_recur.
#pragma once

#include "bindings/python/native/arguments.h"
#include "bindings/python/native/workspace.h"

namespace attn::python {

// `draft_state` is optional.
attn_recur_args read_recur(Arguments& in, const attn_recur_desc& plan, int32_t num_requests,
                           const Workspace& workspace, const attn_state* draft_state);

}  // namespace attn::python
