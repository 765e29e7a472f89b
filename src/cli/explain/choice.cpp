#include "src/cli/explain/choice.h"

#include <algorithm>
#include <cstring>

#include "src/cli/error.h"

namespace attn::cli {

Choice::Choice(const attn_backend* backend, const attn_plan_desc& plan)
    : kernels(explain_kernels(backend, &plan)) {
  try {
    create_plan(backend, plan);
  } catch (const LibraryError& error) {
    if (error.status != ATTN_ERROR_UNSUPPORTED) throw;
    // A backend with no device gives this refusal last, to plans that have their kernels.
    if (std::strstr(error.what(), "can only list kernels") == nullptr) refusal = error.what();
  }
}

std::string Choice::name(attn_phase phase, const char* none) const {
  for (const attn_kernel_info& kernel : kernels) {
    if (kernel.phase == phase && kernel.verdict == ATTN_VERDICT_CHOSEN) return kernel.name;
  }
  return none;
}

bool Choice::is_tuned() const {
  return std::ranges::any_of(kernels, [](const attn_kernel_info& kernel) {
    return std::strstr(kernel.reasons, "the tuning profile") != nullptr;
  });
}

}  // namespace attn::cli
