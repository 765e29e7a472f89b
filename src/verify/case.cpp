#include "src/verify/case.h"

#include "src/verify/reference.h"

#include <algorithm>

namespace attn::test {
namespace {

// " name=value" for each value that is not 0.
std::string fields(std::initializer_list<std::pair<const char*, double>> all) {
  std::string line;
  for (const auto& [name, value] : all) {
    if (value != 0) line += std::format(" {}={:.7g}", name, value);
  }
  return line;
}

template <typename Enum>
const char* name_of(Enum value, std::initializer_list<const char*> names) {
  return names.begin()[static_cast<int>(value)];
}

std::string describe_plan(const Case& c) {
  const attn_plan_desc desc = plan_desc_of(c);
  const attn_plan_desc p = ref_with_defaults(&desc);
  std::string line =
      std::format("heads={}/{} dim={}/{} q={} kv={} out={} page_size={}", p.q_heads, p.kv_heads,
                  p.dim_qk, p.dim_v, ref_dtype_name(p.q_dtype), ref_dtype_name(p.kv_dtype),
                  ref_dtype_name(p.out_dtype), p.page_size);
  line += fields({{"v_in_k", desc.v_in_k},
                  {"row_format", p.row_format},
                  {"scale", desc.scale},
                  {"softcap", p.softcap},
                  {"alibi", p.alibi},
                  {"causal", p.causal},
                  {"window", p.window},
                  {"window_right", p.window_right},
                  {"chunk_size", p.chunk_size},
                  {"max_tree_len", p.max_tree_len},
                  {"tree_positions", c.tree_positions},
                  {"spans", p.spans},
                  {"top_k", p.top_k},
                  {"block_size", desc.block_size},
                  {"index_lens", p.index_lens},
                  {"indices_are_slots", p.indices_are_slots},
                  {"extra_ratio", p.extra_ratio},
                  {"extra_page_size", p.extra_page_size},
                  {"shared_prefixes", p.shared_prefixes},
                  {"batch_invariant", p.batch_invariant}});
  if (p.cp_size > 1) line += std::format(" cp={}/{} by {}", p.cp_rank, p.cp_size, p.cp_interleave);
  if (c.sinks != ATTN_DTYPE_DEFAULT) line += std::format(" sinks={}", ref_dtype_name(c.sinks));
  return line + fields({{"max_requests", p.max_requests},
                        {"max_tokens", p.max_tokens},
                        {"max_query_len", p.max_query_len},
                        {"max_kv_len", p.max_kv_len},
                        {"multiprocessors", c.multiprocessors}});
}

std::string describe_layout(const Case& c) {
  const Layout& l = c.layout;
  const auto orders = {"packed", "slice", "head-major"};
  return std::format("kv={} {} indices={} q={} out={} fp8-scales={}",
                     name_of(l.kv, {"nhd", "hnd", "packed-rows", "interleaved", "v-in-k"}),
                     c.plan.page_size > 0
                         ? name_of(l.table, {"table=dense", "table=rows", "table=csr"})
                         : name_of(l.ragged, {"ragged=lens", "ragged=offsets", "ragged=both"}),
                     ref_dtype_name(l.index_dtype), name_of(l.q, orders), name_of(l.out, orders),
                     name_of(l.scaling, {"none", "per-tensor", "per-head"})) +
         fields({{"lse", l.lse},
                 {"rope_dim", l.rope_dim},
                 {"rows_before", l.rows_before},
                 {"rows_after", l.rows_after},
                 {"keep_padding", l.keep_padding}});
}

std::string describe_requests(const Case& c) {
  constexpr size_t kShown = 48;
  std::string line;
  for (size_t r = 0; r < std::min(c.requests.size(), kShown); ++r) {
    const Request& request = c.requests[r];
    line += std::format(" {}:{}", request.q_len, request.kv_len);
    if (request.tree_len > 0) line += std::format("(tree {})", request.tree_len);
    for (const auto& span : request.spans) line += std::format("[{},{})", span[0], span[1]);
  }
  if (c.requests.size() > kShown) line += std::format(" ... ({} in all)", c.requests.size());
  for (const Prefix& prefix : c.prefixes) {
    line += std::format("; {} share {} keys", prefix.requests, prefix.keys);
  }
  return line;
}

}  // namespace

void use_mla(Case& c, int32_t heads, int32_t dim_qk) {
  c.plan.q_heads = heads;
  c.plan.kv_heads = 1;
  c.plan.dim_qk = dim_qk;
  c.plan.dim_v = dim_qk / 256 * 256;
  c.plan.v_in_k = 1;
  c.plan.scale = 0.0417F;
  c.layout.kv = KvLayout::kVInK;
}

void use_mla_prefill(Case& c) {
  c.plan.kv_heads = c.plan.q_heads;
  c.plan.dim_qk = 192;
  c.plan.dim_v = 128;
  c.plan.scale = 0.0722F;
  c.plan.page_size = 0;
}

attn_plan_desc window_part(attn_plan_desc plan) {
  if (plan.extra_ratio > 0) plan.top_k = 0;
  return plan;
}

attn_plan_desc extra_part(attn_plan_desc plan) {
  plan = ref_with_defaults(&plan);
  plan.page_size = plan.extra_page_size;
  plan.window = 0;
  return plan;
}

attn_plan_desc plan_desc_of(const Case& c) {
  int32_t tokens = c.layout.rows_before;
  int32_t longest_query = 1;
  int32_t longest_kv = 1;
  for (const Request& request : c.requests) {
    tokens += request.q_len;
    longest_query = std::max(longest_query, request.q_len);
    longest_kv = std::max(longest_kv, request.kv_len);
  }
  attn_plan_desc desc = c.plan;
  if (desc.max_requests == 0) desc.max_requests = std::max(static_cast<int>(c.requests.size()), 1);
  if (desc.max_query_len == 0) desc.max_query_len = longest_query;
  if (desc.max_tokens == 0) desc.max_tokens = std::max(tokens, desc.max_query_len);
  if (desc.max_kv_len == 0) desc.max_kv_len = longest_kv;
  return desc;
}

KeyRange visible_keys(const attn_plan_desc& plan, const Request& request, int32_t query) {
  const int64_t position = int64_t{request.kv_len} - request.q_len + query;
  int64_t begin = plan.window > 0 ? std::max<int64_t>(position + 1 - plan.window, 0) : 0;
  int64_t end = plan.causal != 0 ? position + 1 : request.kv_len;
  if (plan.window_right > 0) end = std::min(end, position + plan.window_right);
  if (plan.chunk_size > 0) {
    const int64_t chunk = position / plan.chunk_size * plan.chunk_size;
    begin = std::max(begin, chunk);
    end = std::min(end, chunk + plan.chunk_size);
  }
  return {static_cast<int32_t>(begin), static_cast<int32_t>(end)};
}

std::string describe(const Case& c) {
  return "  plan: " + describe_plan(c) + "\n  layout: " + describe_layout(c) +
         "\n  requests (queries:keys):" + describe_requests(c) + "\n";
}

}  // namespace attn::test
