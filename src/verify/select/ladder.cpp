#include "src/verify/select/ladder.h"

#include <algorithm>

namespace attn::test {
namespace {

// No kernel's support depends on the capacities.
std::vector<attn_kernel_info> explain(Target& target, const SelectCase& c) {
  attn_select_desc desc = c.plan;
  desc.max_requests = desc.max_tokens = desc.max_kv_len = 1;
  return explain_select(target.backend(c.multiprocessors), &desc);
}

}  // namespace

std::string assign_kernel(Target& target, const attn_kernel_info& kernel, SelectCase& c) {
  c.plan.kernel = kernel.name;
  return why_not_chosen(explain(target, c), kernel);
}

SelectCase random_select_case_for(Target& target, const attn_kernel_info& kernel, uint64_t seed) {
  constexpr uint64_t kDraws = 1000;
  SelectCase c;
  for (uint64_t draw = 0; draw < kDraws; ++draw) {
    c = random_select_case(target, Random::seed_of({seed, draw}));
    if (assign_kernel(target, kernel, c).empty()) break;
  }
  return c;
}

std::vector<SelectCase> select_ladder() {
  std::vector<SelectCase> cases;
  SelectCase c{.requests = {{1, 20}}};
  const auto add = [&](const char* name) {
    c.name = name;
    cases.push_back(c);
  };
  add("every-key");
  c.requests = {{1, 60}};
  add("one-page");
  c.requests = {{1, 1000}};
  add("many-pages");
  c.requests = {{1, 1000}, {0, 30}, {20, 700}};
  add("mixed-batch");
  c.plan.q_heads = 64;
  add("64-heads");
  c.plan.ratio = 4;
  add("ratio");
  c.plan.expand_entries = 1;
  add("expanded-groups");

  const std::vector<Request> mixed = c.requests;
  c = {.requests = {{1, 1000}}};
  use_block_scores(c);
  c.plan.page_size = 128;
  add("blocks");
  c.requests = mixed;
  add("blocks-mixed-batch");
  return cases;
}

bool is_served(Target& target, const SelectCase& c) {
  return std::ranges::count(explain(target, c), ATTN_VERDICT_CHOSEN, &attn_kernel_info::verdict) >
         0;
}

std::string problems_of(Target& target, const SelectCase& c) {
  Indexer indexer(target, c);
  indexer.step();
  const bool faulted = indexer.status.take().kind != ATTN_FAULT_NONE;
  return wrong_lists(indexer) + (faulted ? "a fault was reported\n" : "");
}

std::string describe(const SelectCase& c) {
  const attn_select_desc& plan = c.plan;
  std::string line =
      std::format("  {} heads of {}, row_format {}, page_size {}, top_k {},", plan.q_heads,
                  plan.dim, plan.row_format, plan.page_size, plan.top_k);
  if (plan.q_dtype != ATTN_DTYPE_DEFAULT)
    line +=
        std::format(" {} over {},", ref_dtype_name(plan.q_dtype), ref_dtype_name(plan.kv_dtype));
  line += plan.score_kind == ATTN_SCORE_BLOCK_MAX
              ? std::format(" block_size {}, first_blocks {}, last_blocks {},", plan.block_size,
                            plan.first_blocks, plan.last_blocks)
              : std::format(" ratio {}, expand_entries {},", plan.ratio, plan.expand_entries);
  if (plan.indices_are_slots != 0) line += " indices_are_slots,";
  if (c.index_lens) line += " index_lens,";
  line += " queries/positions:";
  for (const Request& request : c.requests)
    line += std::format(" {}/{}", request.q_len, request.kv_len);
  return line + "\n";
}

}  // namespace attn::test
