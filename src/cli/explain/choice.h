// Which kernels the library would choose for a plan.
#pragma once

#include <string>
#include <vector>

#include "src/cli/library.h"

namespace attn::cli {

struct Choice {
  Choice(const attn_backend* backend, const attn_plan_desc& plan);

  // The name of the chosen kernel, or `none`.
  [[nodiscard]] std::string name(attn_phase phase, const char* none) const;
  [[nodiscard]] bool is_tuned() const;

  std::vector<attn_kernel_info> kernels;
  std::string refusal;  // Empty if the plan can be served.
};

// Prints docs/kernels.md.
void print_support_matrix();

}  // namespace attn::cli
