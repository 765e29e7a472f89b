#include "src/cli/explain/indexer.h"

#include <algorithm>

#include "src/cli/library.h"
#include "src/cli/text.h"

namespace attn::cli {
namespace {

constexpr int32_t kLightningPageSize = 64;
constexpr int32_t kPackedDim = 128;

}  // namespace

std::optional<attn_select_desc> read_indexer(const ModelKeys& keys, const attn_plan_desc& layer) {
  auto plan = sized<attn_select_desc>();
  plan.max_requests = layer.max_requests;
  plan.max_tokens = layer.max_tokens;
  plan.max_kv_len = layer.max_kv_len;
  plan.q_heads = keys.count({"sparse_num_index_heads", "index_n_heads"});
  plan.dim = keys.count({"sparse_index_dim", "index_head_dim"});
  if (plan.q_heads == 0 || plan.dim == 0) return std::nullopt;
  plan.q_dtype = layer.q_dtype;
  if (layer.v_in_k == 0) {
    plan.score_kind = ATTN_SCORE_BLOCK_MAX;
    plan.page_size = plan.block_size = layer.block_size;
    plan.top_k = layer.top_k;
    plan.last_blocks = keys.count({"sparse_local_block", "index_local_blocks"});
    return plan;
  }
  plan.page_size = kLightningPageSize;
  if (plan.dim == kPackedDim) {
    plan.row_format = ATTN_ROW_PACKED_132;
    plan.q_dtype = ATTN_DTYPE_E4M3;
  }
  if (layer.extra_ratio > 0) {
    plan.ratio = layer.extra_ratio;
    plan.top_k = layer.top_k;
    return plan;
  }
  plan.ratio = std::max(keys.count({"index_kpool"}), 1);
  plan.top_k = keys.count({"index_topk"}) / plan.ratio;
  plan.expand_entries = plan.ratio > 1;
  // An expanded list always ends with the open group.
  if (plan.ratio > 1 && !keys.flag("index_kpool_always_select_tail")) return std::nullopt;
  return plan;
}

std::string describe_indexer(const attn_select_desc& plan) {
  const std::string sizes = std::format("{} heads of {}, top_k {}, page_size {}", plan.q_heads,
                                        plan.dim, plan.top_k, plan.page_size);
  if (plan.score_kind == ATTN_SCORE_BLOCK_MAX) return "Block indexer: " + sizes;
  return std::format("Lightning indexer: {}, ratio {}, row_format {}", sizes, plan.ratio,
                     plan.row_format);
}

}  // namespace attn::cli
