#include "src/verify/recur/case.h"

namespace attn::test {
namespace {

RecurRequest random_request(Random& random, const RecurCase& c, int32_t max_tokens) {
  RecurRequest request{.tokens = random.pick({0, 1, 1, random.length(max_tokens)}),
                       .is_new = random.chance(0.3),
                       .skipped = random.chance(0.1)};
  if (c.drafts == Drafts::kNone || random.chance(0.3)) return request;
  request.tokens = random.between(1, c.plan.max_draft_len);
  request.accepted = random.between(1, c.plan.max_draft_len);
  if (c.drafts != Drafts::kApart || random.chance(0.5)) return request;
  request.parents = {-1};
  for (int32_t t = 1; t < request.tokens; ++t) request.parents.push_back(random.between(0, t - 1));
  return request;
}

}  // namespace

attn_recur_desc filled_plan(const RecurCase& c) {
  attn_recur_desc plan = c.plan;
  int32_t tokens = c.first_row + c.padding_rows;
  for (const RecurRequest& request : c.requests) tokens += request.tokens;
  const auto default_to = [](int32_t& field, int32_t value) {
    if (field == 0) field = value;
  };
  default_to(plan.k_heads, plan.v_heads);
  default_to(plan.dim_v, plan.dim_k);
  default_to(plan.dtype, ATTN_DTYPE_BF16);
  default_to(plan.state_dtype, ATTN_DTYPE_F32);
  default_to(plan.max_requests, std::max(static_cast<int32_t>(c.requests.size()), 1));
  default_to(plan.max_tokens, std::max(tokens, 1));
  return plan;
}

RecurCase random_recur_case(uint64_t seed, int32_t max_tokens) {
  Random random(seed);
  const auto any_float = [&] {
    return random.pick<attn_dtype>({ATTN_DTYPE_BF16, ATTN_DTYPE_F16, ATTN_DTYPE_F32});
  };
  RecurCase c{.name = std::format("random-{}", seed), .seed = seed};
  attn_recur_desc& plan = c.plan;
  plan.k_heads = random.between(1, 2);
  plan.v_heads = plan.k_heads * random.between(1, 3);
  if (random.chance(0.6)) {  // The others are shaped as models are.
    plan.dim_k = 8 * random.between(1, 16);
    plan.dim_v = 8 * random.between(1, 20);
    plan.dtype = any_float();
    c.index_dtype = random.pick<attn_dtype>({ATTN_DTYPE_I32, ATTN_DTYPE_I64});
  }
  plan.state_dtype = any_float();
  plan.conv_width = random.pick({0, 4, 4});
  plan.channel_gates = random.between(0, 1);
  plan.gate_bound = random.pick({0.0F, 0.0F, 5.0F});
  plan.scale = random.pick({0.0F, 0.7F});
  plan.norm_eps = random.pick({0.0F, 0.5F});
  plan.batch_invariant = random.between(0, 1);
  c.drafts = random.pick({Drafts::kNone, Drafts::kInColumns, Drafts::kApart});
  if (c.drafts != Drafts::kNone) plan.max_draft_len = random.between(1, 5);

  c.layout = {random.chance(0.5), random.chance(0.5), random.between(0, 1)};
  c.fused = random.chance(0.5);
  c.order = random.pick({Order::kPacked, Order::kSlice, Order::kHeadMajor});
  c.gate_dtype = any_float();
  c.conv_weight_dtype = any_float();
  c.first_row = random.pick({0, 0, 3});
  c.padding_rows = random.pick({0, 0, 5});
  c.keep_padding = random.chance(0.3);
  c.bias_mean = random.uniform(-8, 2);
  for (int32_t r = random.between(1, 5); r > 0; --r) {
    c.requests.push_back(random_request(random, c, max_tokens));
  }
  return c;
}

std::string describe(const RecurCase& c) {
  const attn_recur_desc plan = filled_plan(c);
  std::string line = std::format(
      "  {}/{} heads of {}/{}, {}, {} state, conv_width {}, channel_gates {}, gate_bound {:g},",
      plan.k_heads, plan.v_heads, plan.dim_k, plan.dim_v, ref_dtype_name(plan.dtype),
      ref_dtype_name(plan.state_dtype), plan.conv_width, plan.channel_gates, plan.gate_bound);
  if (c.layout.paged) line += " paged,";
  if (c.layout.channels_first) line += " channels first,";
  if (c.drafts != Drafts::kNone) line += c.drafts == Drafts::kApart ? " apart," : " in columns,";
  line += " tokens:";
  for (const RecurRequest& request : c.requests) {
    line += std::format(" {}{}{}{}{}", request.tokens, request.is_new ? "/new" : "",
                        request.skipped ? "/skipped" : "", request.accepted > 0 ? "/draft" : "",
                        request.parents.empty() ? "" : "/tree");
  }
  return line + "\n";
}

}  // namespace attn::test
