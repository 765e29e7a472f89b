#include "src/core/plan_desc.h"

#include "src/core/require.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>

namespace attn {
namespace {

void limit_product(const char* names, int32_t a, int32_t b, int32_t limit) {
  if (int64_t{a} * b <= limit) return;
  fail(ATTN_ERROR_UNSUPPORTED, names, " is ", a, " * ", b, ", but the limit is ", limit);
}

void read_geometry(const attn_plan_desc& desc, Problem& p) {
  p.q_heads = size_field("q_heads", desc.q_heads, 1, kMaxHeads);
  p.kv_heads = size_or("kv_heads", desc.kv_heads, p.q_heads);
  require(p.q_heads % p.kv_heads == 0, "kv_heads is ", p.kv_heads,
          ", but must divide q_heads, which is ", p.q_heads);
  p.group = Divisor(p.q_heads / p.kv_heads);
  p.dim_qk = size_field("dim_qk", desc.dim_qk, 1, kMaxHeadSize);
  p.dim_v = size_or("dim_v", desc.dim_v, p.dim_qk, kMaxHeadSize);

  p.q_dtype = dtype_field("q_dtype", desc.q_dtype, ATTN_DTYPE_BF16, kValueTypes);
  p.kv_dtype = dtype_field("kv_dtype", desc.kv_dtype, p.q_dtype, kValueTypes);
  const attn_dtype usual_output = is_fp8(p.q_dtype) ? ATTN_DTYPE_BF16 : p.q_dtype;
  p.out_dtype = dtype_field("out_dtype", desc.out_dtype, usual_output, kValueTypes);

  p.paged = desc.page_size != 0;
  p.page_size = Divisor(size_or("page_size", desc.page_size, 1, kMaxKvLen));
}

void read_capacities(const attn_plan_desc& desc, Problem& p) {
  p.max_requests = size_field("max_requests", desc.max_requests, 1, kMaxRequests);
  p.max_tokens = size_field("max_tokens", desc.max_tokens, 1);
  limit_product("max_tokens * q_heads", p.max_tokens, p.q_heads, kMaxQueryRows);
  p.max_query_len =
      std::min(size_or("max_query_len", desc.max_query_len, p.max_tokens), p.max_tokens);
  p.max_kv_len = size_field("max_kv_len", desc.max_kv_len, 1, kMaxKvLen);
}

// `zero` says what 0 means.
float factor_field(const char* name, float value, const char* zero) {
  if (std::isfinite(value) && value >= 0) return value;
  std::array<char, 32> digits{};
  std::snprintf(digits.data(), digits.size(), "%g", value);
  fail(ATTN_ERROR_INVALID, name, " is ", digits.data(),
       ", but must be finite and positive, or 0 for ", zero);
}

void read_scores(const attn_plan_desc& desc, Problem& p) {
  p.scale = factor_field("scale", desc.scale, "1 / sqrt(dim_qk)");
  require(p.scale > 0 || p.dim_qk == p.dim_v, "scale is 0, but has no default when dim_qk (",
          p.dim_qk, ") differs from dim_v (", p.dim_v, "): give the model's softmax scale");
  if (p.scale == 0) p.scale = static_cast<float>(1 / std::sqrt(p.dim_qk));
  p.softcap = factor_field("softcap", desc.softcap, "none");
  p.alibi = switch_field("alibi", desc.alibi);
}

void read_masks(const attn_plan_desc& desc, Problem& p) {
  p.causal = switch_field("causal", desc.causal);
  p.window = size_or("window", desc.window, 0, kMaxKvLen);
  p.window_right = size_or("window_right", desc.window_right, 0, kMaxKvLen);
  p.chunked = desc.chunk_size != 0;
  p.chunk_size = Divisor(size_or("chunk_size", desc.chunk_size, 1, kMaxKvLen));
  p.max_tree_len = size_or("max_tree_len", desc.max_tree_len, 0, kMaxKvLen);
  p.spans = switch_field("spans", desc.spans);
}

void read_sparsity(const attn_plan_desc& desc, Problem& p) {
  p.top_k = size_or("top_k", desc.top_k, 0);
  const int32_t block_size = size_or("block_size", desc.block_size, desc.page_size);
  if (!p.sparse()) return;
  require(block_size > 0,
          "block_size is 0, but a ragged plan with top_k has no page_size for it "
          "to default to: give the keys in a block");
  require(block_size % p.page_size.value == 0, "block_size is ", block_size,
          ", but must be a multiple of page_size, which is ", p.page_size.value);
  limit_product("top_k * block_size", p.top_k, block_size, kMaxKvLen);
  p.block_size = Divisor(block_size);
}

Shard read_shard(const attn_plan_desc& desc) {
  const int32_t size = size_or("cp_size", desc.cp_size, 1);
  const int32_t interleave = size_or("cp_interleave", desc.cp_interleave, 1);
  require(desc.cp_rank >= 0 && desc.cp_rank < size, "cp_rank is ", desc.cp_rank,
          ", but must be at least 0 and below cp_size, which is ", size);
  limit_product("cp_size * cp_interleave", size, interleave, kMaxKvLen);
  return {Divisor(size), Divisor(interleave), desc.cp_rank};
}

}  // namespace

Problem make_problem(const attn_plan_desc& desc) {
  require_reserved(desc.reserved);
  Problem problem;
  read_geometry(desc, problem);
  read_capacities(desc, problem);
  read_scores(desc, problem);
  read_masks(desc, problem);
  read_sparsity(desc, problem);
  problem.shared_prefixes = switch_field("shared_prefixes", desc.shared_prefixes);
  problem.batch_invariant = switch_field("batch_invariant", desc.batch_invariant);
  problem.shard = read_shard(desc);
  size_or("decode_workers", desc.decode_workers, 0);
  size_or("split_keys", desc.split_keys, 0, kMaxSplitKeys);
  return problem;
}

attn_plan_desc describe(const Problem& p) {
  const auto flag = [](bool set) { return set ? 1 : 0; };
  const int32_t page_size = p.paged ? p.page_size.value : 0;
  return {.struct_size = sizeof(attn_plan_desc),
          .q_heads = p.q_heads,
          .kv_heads = p.kv_heads,
          .dim_qk = p.dim_qk,
          .dim_v = p.dim_v,
          .q_dtype = p.q_dtype,
          .kv_dtype = p.kv_dtype,
          .out_dtype = p.out_dtype,
          .page_size = page_size,
          .max_requests = p.max_requests,
          .max_tokens = p.max_tokens,
          .max_query_len = p.max_query_len,
          .max_kv_len = p.max_kv_len,
          .scale = p.scale,
          .softcap = p.softcap,
          .alibi = flag(p.alibi),
          .causal = flag(p.causal),
          .window = p.window,
          .window_right = p.window_right,
          .chunk_size = p.chunked ? p.chunk_size.value : 0,
          .max_tree_len = p.max_tree_len,
          .spans = flag(p.spans),
          .top_k = p.top_k,
          .block_size = p.sparse() ? p.block_size.value : page_size,
          .shared_prefixes = flag(p.shared_prefixes),
          .batch_invariant = flag(p.batch_invariant),
          .cp_size = p.shard.size.value,
          .cp_rank = p.shard.rank,
          .cp_interleave = p.shard.interleave.value};
}

}  // namespace attn
