// The rules by which work is cut. The partition follows them, and the layout bounds their results.
#pragma once

#include "kernels/schedule/work.h"

namespace attn {

// A decode worker is not woken for fewer keys than this.
constexpr int32_t kMinWorkerKeys = 64;
// Decode work on at most this many keys is never split.
constexpr int32_t kWholeKeys = 128;

// Split prefill work fills the workers at most this many times.
constexpr int32_t kPrefillSplitRounds = 4;

constexpr int32_t kMaxInvariantSplits = 64;  // Of one request, with batch invariance.

// A shorter shared prefix is cheaper to read again than to merge.
constexpr int32_t kMinPrefixKeys = 64;

// A sparse prefill kernel shares its reads among the tokens that chose a block. That pays for its
// launches in a request with this many tokens and lists, if a block's share of them is this many.
constexpr int32_t kMinSparsePrefillTokens = 128;
constexpr int32_t kMinSparsePrefillLists = 256;
constexpr int32_t kMinTokensPerBlock = 8;

ATTN_HD bool is_sparse_prompt(const Problem& problem, int32_t tokens) {
  return tokens >= kMinSparsePrefillTokens && tokens * problem.kv_heads >= kMinSparsePrefillLists;
}

// No longer query goes to the decode kernel.
ATTN_HD int32_t decode_query_limit(const Problem& problem, const Workspace& ws) {
  return ws.prefill.rows == 0 || problem.sparse()
             ? problem.max_query_len
             : lesser(problem.max_query_len, ws.decode.max_query_len);
}

// Whether a request goes to the prefill kernel.
ATTN_HD bool needs_prefill(const Problem& problem, const Workspace& ws, int32_t q_len,
                           int32_t kv_len) {
  if (!problem.sparse()) return q_len > decode_query_limit(problem, ws);
  if (ws.prefill.rows == 0 || !is_sparse_prompt(problem, q_len)) return false;
  const int32_t pairs = lesser(q_len, ws.prefill.round_lists) * problem.top_k;
  return pairs >= kMinTokensPerBlock * problem.block_size.ceiling(kv_len);
}

// Whether a prefill request's keys may be split.
ATTN_HD bool may_split_prefill(const Problem& problem) {
  return !problem.batch_invariant && !problem.sparse();
}

// Whether prefill workers may pair up. That moves the edges of tiles, and so changes a result's
// bits. And what it wastes is estimated only for causal masks and windows to the left.
inline bool may_pair_prefill(const Problem& problem, const Tiling& prefill) {
  return prefill.workers % 2 == 0 && !problem.batch_invariant && !problem.chunked &&
         problem.window_right == 0;
}

// A prefix can be shared only where masks and scores treat its keys alike for every query.
ATTN_HD bool follows_prefix_hints(const Problem& problem, const Workspace& ws) {
  return problem.shared_prefixes && ws.prefill.rows > 0 && problem.paged && !problem.sparse() &&
         !problem.batch_invariant && problem.window == 0 && !problem.chunked && !problem.alibi;
}

// The places that may hold keys in the list of a sparse token. They include an earlier token's.
ATTN_HD Range list_places(const Problem& problem, int32_t position) {
  const int32_t window = problem.window_keys;
  if (window > 0 && position < 0) return {};
  const int32_t listed =
      problem.top_k > 0 ? problem.top_k * problem.block_size.value : problem.entries_at(position);
  return {window > 0 ? greater(window - 1 - position, 0) : 0, window + listed};
}

// Row tiles of a decode request. A sparse tile holds rows of one token only.
ATTN_HD int32_t decode_row_tiles(const Problem& problem, const Workspace& ws, int32_t q_len) {
  const Divisor& height = ws.decode_cuts.rows;
  return problem.sparse() ? q_len * height.ceiling(problem.group.value)
                          : height.ceiling(q_len * problem.group.value);
}

// The most teams that have work in a batch of that many tokens. It is tight only for short lists.
ATTN_HD int32_t most_decode_teams(const Problem& problem, const Workspace& ws, int32_t tokens) {
  if (!problem.sparse()) return ws.teams;
  const int64_t units = int64_t{tokens} * decode_row_tiles(problem, ws, 1) * ws.head_blocks.value;
  const int64_t places = list_places(problem, problem.max_kv_len - 1).end;
  const int64_t parts =
      ceil_div<int64_t>(round_up<int64_t>(places, ws.decode.keys), kMinWorkerKeys);
  return static_cast<int32_t>(lesser<int64_t>(units * greater<int64_t>(parts, 1), ws.teams));
}

// Partial rows that one team writes for one item, at most.
ATTN_HD int32_t decode_slot_rows(const Problem& problem, const Workspace& ws) {
  const int32_t tokens = problem.sparse() ? 1 : decode_query_limit(problem, ws);
  return ws.team_size * lesser(ws.decode.rows, tokens * problem.group.value);
}

// With batch invariance, how many tokens' worth of partial rows a request may have.
ATTN_HD int32_t invariant_partial_tokens(const Problem& problem) {
  constexpr int32_t kPartialValues = (512 << 10) / sizeof(float);
  return clamped(kPartialValues / problem.dim_v / problem.q_heads, 2, kMaxInvariantSplits);
}

// With batch invariance, splits follow from the request's own lengths alone. There are never fewer
// for more keys, or for fewer queries.
ATTN_HD int32_t invariant_splits(const Problem& problem, int32_t q_len, int32_t keys) {
  constexpr int32_t kSplitKeys = 1024;
  constexpr int32_t kMinSplits = 4;  // A merge of four costs no more than one of two.
  constexpr int32_t kUsualMaxSplits = 16;
  const int32_t most =
      keys >= kMaxInvariantSplits * kSplitKeys ? kMaxInvariantSplits : kUsualMaxSplits;
  const int32_t nearest = (keys + kSplitKeys / 2) / kSplitKeys;
  const int32_t wanted = nearest < 2 ? 1 : clamped(nearest, kMinSplits, most);
  return greater(lesser(wanted, invariant_partial_tokens(problem) / q_len), 1);
}

// The granules that `keys` touches.
ATTN_HD Range granules_of(Range keys, const Divisor& granule) {
  const int32_t begin = granule.quotient(keys.begin);
  return {begin, keys.empty() ? begin : granule.ceiling(keys.end)};
}

// Cuts `keys` into `parts` near-equal runs of granules, and returns number `part`.
ATTN_HD Range even_split(Range keys, const Divisor& granule, int32_t part, int32_t parts) {
  const Range all = granules_of(keys, granule);
  const int32_t share = divided(all.size(), parts);
  const int32_t extra = all.size() - share * parts;
  const int32_t begin = all.begin + part * share + lesser(part, extra);
  const int32_t end = begin + share + (part < extra ? 1 : 0);
  return intersection(keys, {begin * granule.value, end * granule.value});
}

}  // namespace attn
