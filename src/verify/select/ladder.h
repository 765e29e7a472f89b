// The kernels of attn_select, and the cases that `attn check` and the stress test give each.
#pragma once

#include "src/verify/kernels.h"
#include "src/verify/select/indexer.h"

namespace attn::test {

// Names the kernel in the case's plan, which then points into `kernel`. Returns why the kernel
// would not run for that plan, or nothing if it would.
std::string assign_kernel(Target& target, const attn_kernel_info& kernel, SelectCase& c);

// A random case that is assigned to the kernel, and that it serves unless many draws found none.
SelectCase random_select_case_for(Target& target, const attn_kernel_info& kernel, uint64_t seed);

// Each adds one thing to those before it, so that the first failure points at its cause.
std::vector<SelectCase> select_ladder();

// Whether some kernel of the target takes the case.
bool is_served(Target& target, const SelectCase& c);

// Runs the case, and says what is wrong with its lists or its status record. Empty if nothing.
std::string problems_of(Target& target, const SelectCase& c);

std::string describe(const SelectCase& c);

}  // namespace attn::test
