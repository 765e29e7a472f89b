#include "src/cli/bench/workload.h"

#include <regex.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "src/cli/error.h"
#include "src/cli/library.h"
#include "src/cli/text.h"
#include "src/verify/recur/reference.h"
#include "src/verify/reference.h"

namespace attn::cli {

std::vector<Workload> matching_workloads(std::vector<Workload> rows, const std::string& only) {
  if (only.empty()) return rows;

  regex_t pattern;
  if (const int error = regcomp(&pattern, only.c_str(), REG_EXTENDED | REG_NOSUB)) {
    std::array<char, 128> reason{};
    regerror(error, &pattern, reason.data(), reason.size());
    throw InputError(std::format("--only {}: {}", only, reason.data()));
  }
  std::vector<std::string> names;
  std::erase_if(rows, [&](const Workload& row) {
    names.push_back(row.name);
    return row.name != only && regexec(&pattern, row.name.c_str(), 0, nullptr, 0) != 0;
  });
  regfree(&pattern);
  if (rows.empty()) {
    throw InputError("--only " + only + " matches no row; " + suggest(only, names));
  }
  return rows;
}

int64_t query_tokens(const test::Case& c) {
  int64_t tokens = 0;
  for (const test::Request& request : c.requests) tokens += request.q_len;
  return tokens;
}

int32_t longest(const test::Case& c, int32_t test::Request::* length) {
  return std::ranges::max(c.requests, {}, length).*length;
}

RowBytes row_bytes(const test::Case& c) {
  const attn_plan_desc& plan = c.plan;
  const double dim_qk = plan.dim_qk;
  const double dim_v = plan.dim_v;
  const double stored = c.layout.kv == test::KvLayout::kVInK ? dim_qk : dim_qk + dim_v;
  return {.q = dim_qk * plan.q_heads * ref_dtype_bytes(plan.q_dtype),
          .key = plan.row_format != ATTN_ROW_PLAIN
                     ? plan.row_format
                     : stored * plan.kv_heads * ref_dtype_bytes(plan.kv_dtype),
          .out = dim_v * plan.q_heads * ref_dtype_bytes(plan.out_dtype)};
}

Cost cost_of(const test::Case& c) {
  const attn_plan_desc& plan = c.plan;
  const int32_t block = ref_with_defaults(&plan).block_size;
  const double selected = plan.top_k > 0 ? 1.0 * plan.top_k * block : INFINITY;
  const int32_t prefix = c.prefixes.empty() || plan.top_k > 0 ? 0 : c.prefixes[0].keys;
  const auto entries_in = [&](int32_t positions) {
    return plan.extra_ratio > 0 ? positions / plan.extra_ratio : 0;
  };
  double pairs = 0;  // Of a query token and a key that it sees.
  double keys = 0;
  double most_shared = 0;
  for (const test::Request& request : c.requests) {
    if (request.q_len == 0) continue;
    double own_pairs = 0;
    double extra_pairs = 0;
    for (int32_t query = 0; query < request.q_len; query++) {
      const test::KeyRange range = test::visible_keys(plan, request, query);
      const double seen = range.end - range.begin;
      own_pairs += plan.extra_ratio > 0 ? seen : std::min(seen, selected);
      extra_pairs += std::min<double>(entries_in(range.end), selected);
    }
    const int32_t first = test::visible_keys(plan, request, 0).begin;
    const double shared = std::max(prefix - first, 0);
    pairs += own_pairs + extra_pairs;
    keys += std::min<double>(entries_in(request.kv_len), extra_pairs);
    keys += std::min<double>(request.kv_len - first, own_pairs) - shared;
    most_shared = std::max(most_shared, shared);
  }
  const RowBytes bytes = row_bytes(c);
  const int32_t ranks = std::max(plan.cp_size, 1);
  const double padding = c.layout.keep_padding ? 0 : c.layout.rows_after;
  return {.bytes = (keys + most_shared) / ranks * bytes.key +
                   static_cast<double>(query_tokens(c)) * (bytes.q + bytes.out) +
                   padding * bytes.out,
          .flops = 2 * pairs / ranks * plan.q_heads * (1.0 * plan.dim_qk + plan.dim_v),
          .fp8 = is_fp8(plan.q_dtype)};
}

double list_places(const attn_select_desc& plan) {
  if (plan.score_kind == ATTN_SCORE_BLOCK_MAX) return 1.0 * plan.q_heads * plan.top_k;
  return plan.expand_entries != 0 ? (plan.top_k + 1.0) * std::max(plan.ratio, 1) - 1 : plan.top_k;
}

Cost cost_of(const test::SelectCase& c) {
  const attn_select_desc& plan = c.plan;
  const bool by_blocks = plan.score_kind == ATTN_SCORE_BLOCK_MAX;
  const int32_t ratio = std::max(plan.ratio, 1);
  const int32_t block = plan.block_size > 0 ? plan.block_size : plan.page_size;
  // A query that sees no more keys than this keeps them all, and needs no score.
  const int64_t kept = int64_t{plan.top_k} * (by_blocks ? block : 1);
  double pairs = 0;
  double keys = 0;
  double scoring_queries = 0;
  for (const test::Request& request : c.requests) {
    for (int32_t later = 0; later < request.q_len; later++) {
      const int32_t seen = (request.kv_len - later) / ratio;
      if (seen <= kept) break;
      if (later == 0) keys += seen;
      pairs += seen;
      scoring_queries++;
    }
  }
  const double dim = plan.dim;
  const double key_bytes =
      plan.row_format != ATTN_ROW_PLAIN ? plan.row_format : dim * ref_dtype_bytes(plan.kv_dtype);
  const double head_bytes = dim * ref_dtype_bytes(plan.q_dtype) + (by_blocks ? 0 : sizeof(float));
  return {.bytes = keys * key_bytes + scoring_queries * plan.q_heads * head_bytes +
                   plan.max_tokens * list_places(plan) * sizeof(int32_t),
          .flops = 2 * pairs * plan.q_heads * dim,
          .fp8 = is_fp8(plan.q_dtype)};
}

Cost cost_of(const test::RecurCase& c) {
  const attn_recur_desc& plan = c.plan;
  const double tokens = plan.max_tokens;
  const double requests = plan.max_requests;
  const double values = 1.0 * plan.v_heads * plan.dim_v;
  const double channels = 2.0 * plan.k_heads * plan.dim_k + values;
  const double gates = plan.v_heads * (1.0 + (plan.channel_gates != 0 ? plan.dim_k : 1));
  const double state = values * plan.dim_k;
  const double stores = c.drafts == test::Drafts::kNone ? requests : tokens;
  // The stored conv rows of a draft's tokens overlap in all but one.
  const double conv_rows =
      plan.conv_width > 0 ? 2 * test::kHistoryRows * requests + stores - requests : 0;
  const double elements =
      tokens * (channels + gates + values) + (conv_rows + plan.conv_width) * channels;
  return {.bytes = elements * ref_dtype_bytes(plan.dtype) +
                   (requests + stores) * state * ref_dtype_bytes(plan.state_dtype),
          .flops = 6 * tokens * state};
}

Cost cost_of(const Spec& spec) {
  return std::visit([](const auto& c) { return cost_of(c); }, spec);
}

}  // namespace attn::cli
