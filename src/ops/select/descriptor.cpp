#include "src/ops/select/descriptor.h"

#include "kernels/select/score.h"
#include "src/base/dtype.h"
#include "src/core/require.h"

#include <algorithm>
#include <array>

namespace attn::select {
namespace {

// These keep a round's tiles, and a list's positions, inside int32.
constexpr int32_t kMaxSelectKvLen = 1 << 24;
constexpr int32_t kMaxTopK = 1 << 16;
constexpr int32_t kMaxSpan = 1 << 12;

void resolve_keys(attn_select_desc& d) {
  size_field("dim", d.dim, 1, kMaxDim);
  if (d.dim % 16 != 0)
    fail(ATTN_ERROR_UNSUPPORTED, "dim is ", d.dim, ", but must be a multiple of 16");
  const bool packed = d.row_format != ATTN_ROW_PLAIN;
  d.q_dtype =
      dtype_field("q_dtype", d.q_dtype, packed ? ATTN_DTYPE_E4M3 : ATTN_DTYPE_BF16, kValueTypes);
  d.kv_dtype =
      dtype_field("kv_dtype", d.kv_dtype, packed ? ATTN_DTYPE_E4M3 : d.q_dtype, kValueTypes);
  require(!packed || d.row_format == ATTN_ROW_PACKED_132, "row_format is ", d.row_format,
          ", but an indexer's must be 0 or 132");
  require(!packed || (d.dim == kMaxDim && d.kv_dtype == ATTN_DTYPE_E4M3), "dim is ", d.dim,
          " and kv_dtype is ", dtype_name(d.kv_dtype), ", but row_format 132 needs 128 and e4m3");
  size_field("page_size", d.page_size, 1, kMaxKvLen);
}

void resolve_candidates(attn_select_desc& d) {
  size_field("top_k", d.top_k, 1, kMaxTopK);
  const auto require_zero = [&](const char* name, int32_t value, const char* kind) {
    require(value == 0, name, " is ", value, ", but only ", kind, " takes it");
  };
  if (d.score_kind == ATTN_SCORE_RELU_SUM) {
    d.ratio = size_or("ratio", d.ratio, 1, kMaxSpan);
    switch_field("expand_entries", d.expand_entries);
    require(!switch_field("indices_are_slots", d.indices_are_slots) || d.expand_entries == 0,
            "indices_are_slots is set, but with expand_entries a list names positions, which have "
            "no slots in the indexer's cache");
    require_zero("block_size", d.block_size, "ATTN_SCORE_BLOCK_MAX");
    require_zero("first_blocks", d.first_blocks, "ATTN_SCORE_BLOCK_MAX");
    require_zero("last_blocks", d.last_blocks, "ATTN_SCORE_BLOCK_MAX");
    return;
  }
  require(d.score_kind == ATTN_SCORE_BLOCK_MAX, "score_kind is ", d.score_kind,
          ", but must be ATTN_SCORE_RELU_SUM or _BLOCK_MAX");
  require_zero("ratio", d.ratio, "ATTN_SCORE_RELU_SUM");
  require_zero("expand_entries", d.expand_entries, "ATTN_SCORE_RELU_SUM");
  require_zero("indices_are_slots", d.indices_are_slots, "ATTN_SCORE_RELU_SUM");
  d.block_size =
      size_field("block_size", d.block_size != 0 ? d.block_size : d.page_size, 1, kMaxSpan);
  const int64_t forced = int64_t{size_or("first_blocks", d.first_blocks, 0)} +
                         size_or("last_blocks", d.last_blocks, 0);
  require(forced <= d.top_k, "first_blocks and last_blocks are ", forced,
          " together, but count among top_k, which is ", d.top_k);
}

attn_select_desc resolved(attn_select_desc d) {
  require_reserved(d.reserved);
  size_field("q_heads", d.q_heads, 1, kMaxPlainRows);
  resolve_keys(d);
  size_field("max_requests", d.max_requests, 1, kMaxRequests);
  size_field("max_tokens", d.max_tokens, 1, kMaxQueryRows / kMaxPlainRows);
  d.max_query_len = std::min(size_or("max_query_len", d.max_query_len, d.max_tokens), d.max_tokens);
  size_field("max_kv_len", d.max_kv_len, 1, kMaxSelectKvLen);
  resolve_candidates(d);
  return d;
}

Problem make_problem(const attn_select_desc& d) {
  const bool by_blocks = d.score_kind == ATTN_SCORE_BLOCK_MAX;
  return {.by_blocks = by_blocks,
          .heads = d.q_heads,
          .dim = d.dim,
          .q_dtype = d.q_dtype,
          .kv_dtype = d.kv_dtype,
          .row_format = d.row_format,
          .page_size = Divisor(d.page_size),
          .max_requests = d.max_requests,
          .max_tokens = d.max_tokens,
          .max_query_len = d.max_query_len,
          .max_kv_len = d.max_kv_len,
          .top_k = d.top_k,
          .span = Divisor(by_blocks ? d.block_size : d.ratio),
          .expands = d.expand_entries == 1,
          .first_blocks = d.first_blocks,
          .last_blocks = d.last_blocks,
          .indices_are_slots = d.indices_are_slots == 1};
}

}  // namespace

std::span<const SelectKernel* const> kernels() {
  static constexpr std::array kKernels = {&kSm90Kernel, &kSm90BlockKernel, &kPortableKernel,
                                          &kHipKernel, &kCpuKernel};
  return kKernels;
}

Choice::Choice(const Backend& backend, const attn_select_desc& given)
    : desc_(resolved(given)),
      problem_(make_problem(desc_)),
      selection_(backend, kernels(), problem_) {
  const Judgement* chosen = selection_.choose(
      selection_.request(ATTN_PHASE_DECODE, given.kernel, "ATTN_SELECT_KERNEL"), true);
  desc_.kernel = chosen != nullptr ? chosen->kernel->name : nullptr;
}

}  // namespace attn::select
