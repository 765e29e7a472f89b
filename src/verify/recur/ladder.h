// The kernels of the gated delta rule, and the directed cases that `attn check` gives each.
#pragma once

#include "src/verify/kernels.h"
#include "src/verify/recur/case.h"

namespace attn::test {

// The case's plan then points into `kernel`. For a prefill kernel the case also gets a prompt, and
// the sizes and types that such a kernel takes.
void assign_kernel(const attn_kernel_info& kernel, RecurCase& c);

// Each adds one thing to those before it, so that the first failure points at its cause.
std::vector<RecurCase> recur_ladder();

}  // namespace attn::test
