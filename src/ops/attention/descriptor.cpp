#include "src/ops/attention/descriptor.h"

#include "src/base/plan_fields.h"
#include "src/core/require.h"
#include "src/core/row_format.h"
#include "src/core/tuning.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace attn {
namespace {

void check_kind(const PlanField& field, const attn_plan_desc& desc) {
  switch (field.kind) {
    case PlanField::kSize:
      size_field(field.name, field.get(desc), 1);
      break;
    case PlanField::kCount:
      size_or(field.name, field.get(desc), 0);
      break;
    case PlanField::kSwitch:
      switch_field(field.name, field.get(desc));
      break;
    case PlanField::kDtype:
      dtype_field(field.name, field.get(desc), ATTN_DTYPE_BF16, kValueTypes);
      break;
    case PlanField::kFactor:
      require_factor(field.name, field.get<float>(desc));
      break;
  }
}

void fill_defaults(attn_plan_desc& d, const Device& device) {
  const auto default_to = [](int32_t& field, int32_t value) {
    if (field == 0) field = value;
  };
  default_to(d.kv_heads, d.q_heads);
  default_to(d.dim_v, d.dim_qk);
  const bool packed = d.row_format != ATTN_ROW_PLAIN;
  default_to(d.v_in_k, packed || (has_latent_sizes(d) && device.type != ATTN_DEVICE_CPU) ? 1 : 0);
  default_to(d.q_dtype, ATTN_DTYPE_BF16);
  default_to(d.kv_dtype, packed ? ATTN_DTYPE_E4M3 : d.q_dtype);
  default_to(d.out_dtype, is_fp8(d.q_dtype) ? ATTN_DTYPE_BF16 : d.q_dtype);
  default_to(d.max_query_len, d.max_tokens);
  d.max_query_len = std::min(d.max_query_len, d.max_tokens);
  if (d.scale == 0 && d.dim_qk == d.dim_v) d.scale = static_cast<float>(1 / std::sqrt(d.dim_qk));
  if (d.indices_are_slots == 1 || d.extra_ratio > 0) default_to(d.block_size, 1);
  if (d.extra_ratio > 0) default_to(d.extra_page_size, d.page_size);
  if (d.block_size == 0 || d.top_k == 0) d.block_size = d.page_size;
  default_to(d.cp_size, 1);
  default_to(d.cp_interleave, 1);
}

void check_limits(const attn_plan_desc& d) {
#define ATTN_LIMIT(field, limit) size_or(#field, d.field, 0, limit)
  ATTN_LIMIT(q_heads, kMaxHeads);
  ATTN_LIMIT(dim_qk, kMaxHeadSize);
  ATTN_LIMIT(dim_v, kMaxHeadSize);
  ATTN_LIMIT(page_size, kMaxKvLen);
  ATTN_LIMIT(max_requests, kMaxRequests);
  ATTN_LIMIT(max_kv_len, kMaxKvLen);
  ATTN_LIMIT(window, kMaxKvLen);
  ATTN_LIMIT(window_right, kMaxKvLen);
  ATTN_LIMIT(chunk_size, kMaxKvLen);
  ATTN_LIMIT(max_tree_len, kMaxKvLen);
  ATTN_LIMIT(extra_ratio, kMaxKvLen);
  ATTN_LIMIT(extra_page_size, d.row_format == ATTN_ROW_PLAIN ? kMaxKvLen : kMaxPackedPageSize);
  ATTN_LIMIT(decode_workers, INT32_MAX);
  ATTN_LIMIT(split_keys, kMaxSplitKeys);
#undef ATTN_LIMIT
  const auto limit_product = [](const char* names, int32_t a, int32_t b, int32_t limit) {
    if (int64_t{a} * b <= limit) return;
    fail(ATTN_ERROR_UNSUPPORTED, names, " is ", a, " * ", b, ", but the limit is ", limit);
  };
  limit_product("max_tokens * q_heads", d.max_tokens, d.q_heads, kMaxQueryRows);
  limit_product("top_k * block_size", d.top_k, d.block_size, kMaxKvLen);
  limit_product("cp_size * cp_interleave", d.cp_size, d.cp_interleave, kMaxKvLen);
}

void check_agreement(const attn_plan_desc& d) {
  require(d.q_heads % d.kv_heads == 0, "kv_heads is ", d.kv_heads,
          ", but must divide q_heads, which is ", d.q_heads);
  require(d.scale > 0, "scale is 0, but has no default when dim_qk (", d.dim_qk,
          ") differs from dim_v (", d.dim_v, "): give the model's softmax scale");
  require(d.v_in_k == 0 || d.dim_v <= d.dim_qk, "v_in_k is set, but dim_v is ", d.dim_v,
          " and dim_qk only ", d.dim_qk);
  require(d.top_k == 0 || d.block_size > 0,
          "block_size is 0, but a ragged plan with top_k has no page_size for it "
          "to default to: give the keys in a block");
  require(d.cp_rank < d.cp_size, "cp_rank is ", d.cp_rank, ", but must be below cp_size, which is ",
          d.cp_size);
}

// The first field that asks more of a key's position than a causal window does. NULL for none.
const char* other_use_of_positions(const attn_plan_desc& d) {
  for (const auto& [name, set] : {std::pair{"window_right", d.window_right > 0},
                                  {"chunk_size", d.chunk_size > 0},
                                  {"max_tree_len", d.max_tree_len > 0},
                                  {"spans", d.spans == 1},
                                  {"alibi", d.alibi == 1},
                                  {"cp_size", d.cp_size > 1}}) {
    if (set) return name;
  }
  return nullptr;
}

void check_lists(const attn_plan_desc& d) {
  require(d.top_k > 0 || (d.index_lens == 0 && d.indices_are_slots == 0),
          "top_k is 0, but index_lens and indices_are_slots describe its lists");
  require(d.extra_ratio > 0 || d.extra_page_size == 0, "extra_page_size is ", d.extra_page_size,
          ", but with an extra_ratio of 0 there is no extra cache");
  if (d.extra_ratio == 0 && d.indices_are_slots == 0) return;

  const char* option = d.extra_ratio > 0 ? "extra_ratio" : "indices_are_slots";
  require(d.page_size > 0, "page_size is 0, but ", option, " needs a paged cache");
  require(d.top_k == 0 || d.block_size == 1, "block_size is ", d.block_size, ", but with ", option,
          " it must be 1");
  if (const char* other = other_use_of_positions(d)) {
    fail(ATTN_ERROR_INVALID, other, " is set, but ", option, " brings keys that have no position");
  }
  if (d.extra_ratio == 0) {
    require(d.causal == 0 && d.window == 0,
            "causal or window is set, but indices_are_slots brings keys that have no position: "
            "list only those that a query sees");
    return;
  }
  require(d.causal == 1 && d.window > 0, "extra_ratio is set, which needs causal and a window");
  require(d.kv_heads == 1 && d.v_in_k == 1,
          "extra_ratio is set, which needs v_in_k and one KV head");
}

// Kernels find packed rows one by one in any case, so a window over them is a list too. That serves
// DeepSeek V4's layers that have no extra cache in the same way as its others.
bool lists_its_window(const attn_plan_desc& d) {
  return d.extra_ratio > 0 || (d.row_format != ATTN_ROW_PLAIN && d.top_k == 0 && d.causal == 1 &&
                               other_use_of_positions(d) == nullptr);
}

}  // namespace

attn_plan_desc resolved(attn_plan_desc desc, const Device& device) {
  require_reserved(desc.reserved);
  for (const PlanField& field : kPlanFields) check_kind(field, desc);
  fill_defaults(desc, device);
  check_limits(desc);
  check_agreement(desc);
  check_lists(desc);
  require(desc.row_format != ATTN_ROW_PACKED_132, "row_format is 132, which is for attn_select");
  check_row_format(desc, "kv_dtype", desc.kv_dtype);
  return desc;
}

Problem make_problem(const attn_plan_desc& d) {
  return {.q_heads = d.q_heads,
          .kv_heads = d.kv_heads,
          .group = Divisor(d.q_heads / d.kv_heads),
          .dim_qk = d.dim_qk,
          .dim_v = d.dim_v,
          .q_dtype = d.q_dtype,
          .kv_dtype = d.kv_dtype,
          .out_dtype = d.out_dtype,
          .v_in_k = d.v_in_k == 1,
          .paged = d.page_size > 0,
          .page_size = Divisor(std::max(d.page_size, 1)),
          .max_requests = d.max_requests,
          .max_tokens = d.max_tokens,
          .max_query_len = d.max_query_len,
          .max_kv_len = d.max_kv_len,
          .scale = d.scale,
          .softcap = d.softcap,
          .alibi = d.alibi == 1,
          .causal = d.causal == 1,
          .chunked = d.chunk_size > 0,
          .spans = d.spans == 1,
          .window = d.window,
          .window_right = d.window_right,
          .chunk_size = Divisor(std::max(d.chunk_size, 1)),
          .max_tree_len = d.max_tree_len,
          .top_k = d.top_k,
          .block_size = Divisor(d.top_k > 0 ? d.block_size : 1),
          .shared_prefixes = d.shared_prefixes == 1,
          .batch_invariant = d.batch_invariant == 1,
          .shard = {Divisor(d.cp_size), Divisor(d.cp_interleave), d.cp_rank},
          .row_format = d.row_format,
          .window_keys = lists_its_window(d) ? d.window : 0,
          .index_lens = d.index_lens == 1,
          .indices_are_slots = d.indices_are_slots == 1,
          .has_extra = d.extra_ratio > 0,
          .extra_ratio = Divisor(std::max(d.extra_ratio, 1)),
          .extra_page_size = Divisor(std::max(d.extra_page_size, 1))};
}

}  // namespace attn
