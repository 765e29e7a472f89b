// Reads the rows of attn_select and attn_recur. The library judges their plans.
#include "src/cli/bench/row_reader.h"

namespace attn::cli {
namespace {

using test::Request;

void fit_capacities(auto& plan, const std::vector<Request>& requests) {
  int64_t tokens = 0;
  for (const Request& request : requests) tokens += request.q_len;
  require(tokens <= kMaxTokens, std::format("more than {} query tokens", kMaxTokens));
  plan.max_requests = static_cast<int32_t>(requests.size());
  plan.max_tokens = static_cast<int32_t>(tokens);
  plan.max_query_len = std::ranges::max(requests, {}, &Request::q_len).q_len;
}

}  // namespace

test::SelectCase read_select(RowReader& row) {
  test::SelectCase c{.plan = sized<attn_select_desc>(), .requests = read_requests(row)};
  attn_select_desc& plan = c.plan;
  fit_capacities(plan, c.requests);
  plan.max_kv_len =
      std::max(kKvCapacity, std::ranges::max(c.requests, {}, &Request::kv_len).kv_len);
  const bool by_blocks = row.choose("score_kind", {"relu_sum", "block_max"}, false);
  plan.score_kind = by_blocks ? ATTN_SCORE_BLOCK_MAX : ATTN_SCORE_RELU_SUM;
  plan.q_heads = row.count("q_heads", 1, 1);
  plan.dim = row.count("dim", 1, 1);
  plan.page_size = row.count("page", 1, 1);
  plan.top_k = row.count("top_k", 1, 1);
  plan.row_format = row.count("row_format");
  const bool packed = plan.row_format != ATTN_ROW_PLAIN;
  plan.q_dtype = row.dtype("q_dtype", packed ? ATTN_DTYPE_E4M3 : ATTN_DTYPE_BF16);
  plan.kv_dtype = row.dtype("kv_dtype", packed ? ATTN_DTYPE_E4M3 : plan.q_dtype);
  plan.ratio = row.count("ratio");
  plan.expand_entries = row.flag("expand_entries");
  plan.indices_are_slots = row.flag("indices_are_slots");
  plan.block_size = row.count("block_size");
  plan.first_blocks = row.count("first_blocks");
  plan.last_blocks = row.count("last_blocks");
  c.index_lens = row.flag("index_lens");
  return c;
}

test::RecurCase read_recur(RowReader& row) {
  test::RecurCase c{.plan = sized<attn_recur_desc>(), .fused = false};
  attn_recur_desc& plan = c.plan;
  const std::vector<Request> requests = read_requests(row, /*with_kv_len=*/false);
  fit_capacities(plan, requests);
  plan.v_heads = row.count("v_heads", 1, 1);
  plan.k_heads = row.count("k_heads", plan.v_heads, 1);
  plan.dim_k = row.count("dim_k", 1, 1);
  plan.dim_v = row.count("dim_v", plan.dim_k, 1);
  plan.dtype = row.dtype("dtype", ATTN_DTYPE_BF16);
  plan.state_dtype = row.dtype("state_dtype", ATTN_DTYPE_F32);
  plan.conv_width = row.count("conv_width");
  plan.channel_gates = row.flag("channel_gates");
  if (const auto bound = row.find("gate_bound"))
    plan.gate_bound = static_cast<float>(bound->amount());
  plan.batch_invariant = row.flag("batch_invariant");
  const bool drafts = row.flag("drafts");
  if (drafts) {
    c.drafts = test::Drafts::kInColumns;
    plan.max_draft_len = plan.max_query_len;
  }
  for (const Request& request : requests) {
    c.requests.push_back({.tokens = request.q_len, .accepted = drafts ? 1 : 0});
  }
  return c;
}

}  // namespace attn::cli
