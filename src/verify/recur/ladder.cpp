#include "src/verify/recur/ladder.h"

namespace attn::test {

void assign_kernel(const attn_kernel_info& kernel, RecurCase& c) {
  const bool decodes = kernel.phase == ATTN_PHASE_DECODE;
  const bool on_hopper = std::string_view(kernel.name).starts_with("sm90");
  (decodes ? c.plan.decode_kernel : c.plan.prefill_kernel) = kernel.name;
  if (on_hopper || !decodes) c.plan.dim_k = c.plan.dim_v = 128;
  if (on_hopper) {
    c.plan.dtype = ATTN_DTYPE_BF16;
    if (c.plan.state_dtype == ATTN_DTYPE_F16) c.plan.state_dtype = ATTN_DTYPE_BF16;
    if (decodes) c.plan.state_dtype = ATTN_DTYPE_F32;
  }
  if (decodes) return;
  if (c.plan.dtype == ATTN_DTYPE_F32) c.plan.dtype = ATTN_DTYPE_F16;
  c.requests.push_back({.tokens = 64 + static_cast<int32_t>(c.seed % 37)});
}

std::vector<RecurCase> recur_ladder() {
  std::vector<RecurCase> cases;
  RecurCase c{.requests = {{1, true}}};
  const auto add = [&](const char* name) {
    c.name = name;
    cases.push_back(c);
  };
  c.plan.conv_width = 0;
  add("first-token");
  c.requests = {{1}};
  add("stored-state");
  c.plan.conv_width = 4;
  add("convolution");
  c.requests = {{70, true}};
  add("prompt");
  c.requests = {{1}, {0}, {2, true}, {.tokens = 2, .skipped = true}, {67}};
  c.padding_rows = 3;
  add("mixed-batch");
  c.layout = {.paged = true, .channels_first = true, .first_slot = 1};
  add("paged-state");
  c.plan.channel_gates = 1;
  add("channel-gates");
  c.plan.gate_bound = 5;
  add("bounded-gates");
  c.plan.state_dtype = ATTN_DTYPE_BF16;
  add("bf16-state");

  c.plan.state_dtype = ATTN_DTYPE_F32;
  c.plan.max_draft_len = 4;
  c.drafts = Drafts::kInColumns;
  c.requests = {{.tokens = 4, .accepted = 3}, {5}};
  add("drafts-in-columns");
  c.drafts = Drafts::kApart;
  c.requests[0].parents = {-1, 0, 0, 1};
  add("draft-tree");
  c.plan.dtype = c.plan.state_dtype = ATTN_DTYPE_F16;
  c.plan.dim_k = 72;
  c.plan.dim_v = 40;
  add("other-sizes-in-fp16");
  return cases;
}

}  // namespace attn::test
