#include "src/cli/bench/row_plan.h"

#include "src/cli/error.h"
#include "src/cli/text.h"

namespace attn::cli {

Spec with_kernels(Spec spec, const KernelFlags& flags) {
  if (auto* c = std::get_if<test::Case>(&spec)) {
    flags.apply(&c->plan);
    return spec;
  }
  if (flags.decode_workers != 0 || flags.split_keys != 0) {
    throw InputError("--decode-workers and --split-keys are only for attention rows");
  }
  if (auto* c = std::get_if<test::RecurCase>(&spec)) {
    c->plan.decode_kernel = c_str_or_null(flags.decode);
    c->plan.prefill_kernel = c_str_or_null(flags.prefill);
    return spec;
  }
  if (!flags.prefill.empty()) {
    throw InputError("a select row has one kernel, which --decode-kernel names");
  }
  std::get<test::SelectCase>(spec).plan.kernel = c_str_or_null(flags.decode);
  return spec;
}

Plan create_plan(const attn_backend* backend, const Spec& spec) {
  attn_plan* plan = nullptr;
  if (const auto* select = std::get_if<test::SelectCase>(&spec)) {
    require_ok(attn_select_plan_create(backend, &select->plan, &plan));
  } else if (const auto* recur = std::get_if<test::RecurCase>(&spec)) {
    require_ok(attn_recur_plan_create(backend, &recur->plan, &plan));
  } else {
    return create_plan(backend, std::get<test::Case>(spec).plan);
  }
  return Plan(plan);
}

std::string chosen_kernels(const attn_backend* backend, const Spec& spec) {
  std::vector<attn_kernel_info> kernels;
  if (const auto* select = std::get_if<test::SelectCase>(&spec)) {
    kernels = explain_select_kernels(backend, &select->plan);
  } else if (const auto* recur = std::get_if<test::RecurCase>(&spec)) {
    kernels = explain_recur_kernels(backend, &recur->plan);
  } else {
    kernels = explain_kernels(backend, &std::get<test::Case>(spec).plan);
  }
  std::vector<std::string> names;
  for (const attn_kernel_info& kernel : kernels) {
    if (kernel.verdict == ATTN_VERDICT_CHOSEN) names.emplace_back(kernel.name);
  }
  return join(names, " ");
}

}  // namespace attn::cli
