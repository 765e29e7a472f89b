#include "src/verify/kernels.h"

#include "src/verify/random_case.h"

#include <string_view>

namespace attn::test {
namespace {

template <class Desc, class Explain>
std::vector<attn_kernel_info> explain_each(const attn_backend* backend, Desc desc,
                                           attn_status (*count_kernels)(int32_t*),
                                           Explain explain) {
  int32_t count = 0;
  require(count_kernels(&count));
  std::vector<attn_kernel_info> all(count, sized<attn_kernel_info>());
  for (int32_t i = 0; i < count; ++i) require(explain(backend, desc, i, &all[i]));
  return all;
}

std::vector<attn_kernel_info> usable(std::vector<attn_kernel_info> all) {
  std::erase_if(all, [](const auto& kernel) { return kernel.verdict == ATTN_VERDICT_REJECTED; });
  return all;
}

}  // namespace

std::vector<attn_kernel_info> explain_all(const attn_backend* backend, const attn_plan_desc* desc) {
  return explain_each(backend, desc, attn_kernel_count, attn_kernel_explain);
}

std::vector<attn_kernel_info> explain_select(const attn_backend* backend,
                                             const attn_select_desc* desc) {
  return explain_each(backend, desc, attn_select_kernel_count, attn_select_kernel_explain);
}

std::vector<attn_kernel_info> kernels_of(Target& target) {
  return usable(explain_all(target.backend(), nullptr));
}

std::vector<attn_kernel_info> recur_kernels_of(Target& target) {
  return usable(
      explain_each(target.backend(), nullptr, attn_recur_kernel_count, attn_recur_kernel_explain));
}

std::vector<attn_kernel_info> select_kernels_of(Target& target) {
  return usable(explain_select(target.backend(), nullptr));
}

std::string why_not_chosen(const std::vector<attn_kernel_info>& verdicts,
                           const attn_kernel_info& kernel) {
  for (const attn_kernel_info& info : verdicts) {
    if (info.phase == kernel.phase && std::string_view(info.name) == kernel.name &&
        info.verdict != ATTN_VERDICT_CHOSEN) {
      return info.reasons;
    }
  }
  return "";
}

bool is_served(Target& target, const Case& c) {
  const attn_plan_desc desc = plan_desc_of(c);
  attn_plan* plan = nullptr;
  const attn_status status = attn_plan_create(target.backend(c.multiprocessors), &desc, &plan);
  attn_plan_destroy(plan);
  return status == ATTN_OK;
}

std::string assign_kernel(Target& target, const attn_kernel_info& kernel, Case& c) {
  (kernel.phase == ATTN_PHASE_DECODE ? c.plan.decode_kernel : c.plan.prefill_kernel) = kernel.name;
  const attn_plan_desc desc = plan_desc_of(c);
  return why_not_chosen(explain_all(target.backend(c.multiprocessors), &desc), kernel);
}

Case random_case_for(Target& target, const attn_kernel_info& kernel, uint64_t seed) {
  constexpr uint64_t kDraws = 1000;
  Case c;
  for (uint64_t draw = 0; draw < kDraws; ++draw) {
    c = random_case(target, kernel.phase, Random::seed_of({seed, draw}));
    if (assign_kernel(target, kernel, c).empty()) break;
  }
  return c;
}

}  // namespace attn::test
