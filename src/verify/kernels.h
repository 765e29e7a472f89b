// Asks the library about its kernels.
#pragma once

#include "src/verify/case.h"

namespace attn::test {

// What the library makes of each kernel of an operation for `desc`, which may be null.
std::vector<attn_kernel_info> explain_all(const attn_backend* backend, const attn_plan_desc* desc);
std::vector<attn_kernel_info> explain_select(const attn_backend* backend,
                                             const attn_select_desc* desc);

// Those that run on the target.
std::vector<attn_kernel_info> kernels_of(Target& target);
std::vector<attn_kernel_info> recur_kernels_of(Target& target);
std::vector<attn_kernel_info> select_kernels_of(Target& target);

// Why the kernel is not among the chosen of those verdicts. Empty if it is.
std::string why_not_chosen(const std::vector<attn_kernel_info>& verdicts,
                           const attn_kernel_info& kernel);

// Whether the library makes a plan for the case.
bool is_served(Target& target, const Case& c);

// Names the kernel in the case's plan, which then points into `kernel`. Returns why the kernel
// would not run for that plan, or nothing if it would.
std::string assign_kernel(Target& target, const attn_kernel_info& kernel, Case& c);

// A random case that is assigned to the kernel, and that it serves unless many draws found none.
Case random_case_for(Target& target, const attn_kernel_info& kernel, uint64_t seed);

}  // namespace attn::test
