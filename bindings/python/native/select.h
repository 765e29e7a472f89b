// Reads the arguments of attn_select.
#pragma once

#include "bindings/python/native/arguments.h"
#include "bindings/python/native/workspace.h"

namespace attn::python {

// The result points at `table`.
attn_select_args read_select(Arguments& in, const attn_select_desc& plan, int32_t num_requests,
                             const Workspace& workspace, attn_page_table& table);

}  // namespace attn::python
