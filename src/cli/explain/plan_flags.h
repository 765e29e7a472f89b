// The fields of attn_plan_desc as command-line flags.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "src/cli/library.h"

namespace attn::cli {

class PlanFlags {
 public:
  explicit PlanFlags(Options& options);
  PlanFlags(const PlanFlags&) = delete;
  PlanFlags& operator=(const PlanFlags&) = delete;

  // Sets the fields whose flags were given.
  void apply(attn_plan_desc* desc) const;

 private:
  std::vector<std::function<void(attn_plan_desc&)>> edits_;
  KernelFlags kernels_;
};

// A server's usual causal, paged plan, with no heads yet.
attn_plan_desc usual_plan();

// The flags that turn usual_plan() into `desc`.
std::string as_flags(const attn_plan_desc& desc);

}  // namespace attn::cli
