// A row's plan, whatever its operation.
#pragma once

#include "src/cli/bench/workload.h"
#include "src/cli/library.h"

namespace attn::cli {

// The result points into `flags`. Throws InputError for a flag that the operation does not have.
Spec with_kernels(Spec spec, const KernelFlags& flags);

Plan create_plan(const attn_backend* backend, const Spec& spec);

// Their names. Empty if no kernel takes the plan.
std::string chosen_kernels(const attn_backend* backend, const Spec& spec);

}  // namespace attn::cli
