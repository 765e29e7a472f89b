#include "kernels/schedule/layout.h"

#include <bit>

#include "kernels/schedule/ledger.h"

namespace attn {
namespace {

constexpr uint64_t kPartAlignment = 256;

// The largest team that divides the KV heads, and leaves few workers outside any team.
int32_t team_size_for(int32_t kv_heads, int32_t workers) {
  constexpr int32_t kMaxTeamSize = 8;
  constexpr int32_t kIdleOneIn = 16;
  for (int32_t size = kMaxTeamSize; size > 1; --size) {
    if (kv_heads % size == 0 && workers % size <= workers / kIdleOneIn) return size;
  }
  return 1;
}

// The most keys that one decode request can have.
int32_t most_decode_keys(const Problem& problem, int32_t query_limit) {
  if (problem.sparse()) return list_places(problem, problem.max_kv_len - 1).size();
  const int32_t keys = problem.shard.keys_before(problem.max_kv_len);
  // Spans and trees reach past a window, and so does a query that sees later keys.
  if (problem.window == 0 || !problem.causal || problem.spans || problem.max_tree_len > 0)
    return keys;
  return lesser(keys, problem.window + query_limit - 1);
}

// With batch invariance, the most that queries times splits adds up to over all split requests.
int64_t invariant_split_tokens(const Problem& problem, int32_t query_limit, int64_t tokens) {
  const int32_t splits = invariant_splits(problem, 1, most_decode_keys(problem, query_limit));
  if (splits == 1) return 0;
  return lesser(tokens * splits, int64_t{problem.max_requests} * invariant_partial_tokens(problem));
}

Cuts cuts_of(const Tiling& tiling) {
  return {Divisor(greater(tiling.rows, 1)), Divisor(greater(tiling.keys, 1))};
}

}  // namespace

WorkspaceLayout::WorkspaceLayout(const Problem& problem, Tiling decode, Tiling prefill)
    : dim_v_(problem.dim_v) {
  Workspace& ws = constants_;
  ws.decode = decode;
  ws.prefill = prefill;
  if (!may_pair_prefill(problem, prefill)) ws.prefill.pair_percent = 0;
  ws.team_size = team_size_for(problem.kv_heads, decode.workers);
  ws.teams = decode.workers / ws.team_size;
  ws.decode_cuts = cuts_of(decode);
  ws.prefill_cuts = cuts_of(prefill);
  ws.head_blocks = Divisor(problem.kv_heads / ws.team_size);
  const int64_t requests = problem.max_requests;
  const bool extras = problem.shared_prefixes || problem.spans || problem.max_tree_len > 0;
  ledger_bytes_ = Ledger::bytes(requests, problem.shared_prefixes ? requests : 0, extras);

  const int64_t group = problem.group.value;
  const int64_t head_blocks = ws.head_blocks.value;
  const int32_t query_limit = decode_query_limit(problem, ws);
  const int64_t tokens = lesser<int64_t>(problem.max_tokens, requests * query_limit);
  const int64_t token_tiles = ceil_div<int64_t>(group, decode.rows);
  const int64_t tiles = problem.sparse() ? tokens * token_tiles
                                         : tokens * group / decode.rows + lesser(requests, tokens);
  const int64_t units = tiles * head_blocks;
  const bool hints = follows_prefix_hints(problem, ws);
  const int64_t shared_rows = hints ? tokens * problem.q_heads : 0;

  int64_t decode_rows = 0;
  decode_items_ = units + int64_t{2} * ws.teams + 1;
  if (problem.batch_invariant) {
    const int64_t split_tokens = invariant_split_tokens(problem, query_limit, tokens);
    decode_items_ += split_tokens * token_tiles * head_blocks;
    decode_rows = split_tokens * problem.q_heads;
    merges_ = units;
  } else {
    decode_rows = int64_t{2} * ws.teams * decode_slot_rows(problem, ws) + shared_rows;
    merges_ = hints ? units : ws.teams;
  }

  int64_t prefill_rows = 0;
  if (prefill.rows > 0) {
    const int64_t split_works =
        may_split_prefill(problem) ? int64_t{kPrefillSplitRounds} * prefill.workers : 0;
    // A token is in a prefill request or under a shared prefix, never both.
    prefill_items_ = problem.max_tokens * group / prefill.rows + requests + split_works;
    prefill_rows = split_works * prefill.rows + shared_rows;
    merges_ += split_works / 2;
  }

  constexpr int64_t kLimit = 1 << 30;  // Two such counts add up inside int32.
  fits_ = decode_items_ < kLimit && prefill_items_ * problem.kv_heads < kLimit &&
          decode_rows + prefill_rows < kLimit;
  if (!fits_) return;
  ws.prefill_partial_begin = static_cast<int32_t>(decode_rows);
  ws.partial_rows = static_cast<int32_t>(decode_rows + prefill_rows);
}

uint64_t WorkspaceLayout::bytes() const {
  Workspace parts;
  return carve(0, parts);
}

Workspace WorkspaceLayout::at(void* base) const {
  Workspace parts = constants_;
  carve(reinterpret_cast<uintptr_t>(base), parts);
  return parts;
}

uint64_t WorkspaceLayout::carve(uintptr_t base, Workspace& parts) const {
  uint64_t used = 0;
  const auto take = [&]<class T>(T*& part, int64_t count) {
    part = std::bit_cast<T*>(base + used);
    used += round_up<uint64_t>(count * sizeof(T), kPartAlignment);
  };
  take(parts.header, 1);
  take(parts.team_items, constants_.teams);
  take(parts.decode_items, decode_items_);
  take(parts.prefill_items, prefill_items_);
  take(parts.merges, merges_);
  take(parts.ledger, ledger_bytes_);
  take(parts.partial_lse, constants_.partial_rows);
  take(parts.partial_out, int64_t{constants_.partial_rows} * dim_v_);
  take(parts.scratch, constants_.prefill.scratch_bytes);
  return used;
}

}  // namespace attn
