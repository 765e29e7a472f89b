// Schedules one round: notes its tokens, lists the groups that need scores, and gives each worker
// an equal run of their tiles.
#pragma once

#include "kernels/common/fault.h"
#include "kernels/select/params.h"

namespace attn::select {

// What a thread's tokens add to the round.
struct Sums {
  int32_t groups;
  int32_t tiles;
};

// A block has `thread`, `threads` and sync(). `sums` has room for each of its threads.
template <class Block>
class RoundScheduler {
 public:
  ATTN_HD RoundScheduler(const ScheduleParams& p, int32_t round, Block block, Sums* sums)
      : p_(p),
        ws_(p.workspace),
        block_(block),
        sums_(sums),
        tokens_{round * ws_.round_tokens,
                lesser((round + 1) * ws_.round_tokens, p.problem.max_tokens)},
        shares_(ws_.shares + int64_t{round} * ws_.tiling.workers) {}

  ATTN_HD void run() const {
    const int32_t thread = block_.thread;
    const int32_t chunk = ceil_div(tokens_.size(), block_.threads);
    const Range own = intersection(
        tokens_, {tokens_.begin + thread * chunk, tokens_.begin + (thread + 1) * chunk});
    if (tokens_.begin == 0 && thread == 0)
      *ws_.header = {ws_.signature, p_.q_offsets[p_.num_requests]};
    for (int32_t t = own.begin; t < own.end; ++t) ws_.tokens[t] = {0, -1, 0};
    for (int32_t w = thread; w < ws_.tiling.workers; w += block_.threads) shares_[w] = {};
    block_.sync();
    for (int32_t r = thread; r < p_.num_requests; r += block_.threads) note_request(r);
    block_.sync();
    sums_[thread] = {};
    for_each_group(own, [&](const Group& group) {
      sums_[thread] = {sums_[thread].groups + 1, sums_[thread].tiles + group.tiles};
    });
    block_.sync();
    deal(own);
  }

 private:
  ATTN_HD void note_request(int32_t r) const {
    const int64_t begin = p_.q_offsets[r];
    const int64_t end = p_.q_offsets[r + 1];
    const int64_t kv_len = p_.kv_lens[r];
    if (begin < 0 || end < begin || end > p_.problem.max_tokens)
      return report_fault(p_.status, ATTN_FAULT_OFFSETS, r);
    if (end - begin > p_.problem.max_query_len)
      return report_fault(p_.status, ATTN_FAULT_QUERY_LEN, r);
    if (kv_len < 0 || kv_len > p_.problem.max_kv_len)
      return report_fault(p_.status, ATTN_FAULT_KV_LEN, r);
    const Range here =
        intersection(tokens_, {static_cast<int32_t>(begin), static_cast<int32_t>(end)});
    for (int32_t first = here.begin; first < here.end; first += ws_.tiling.tokens) {
      const int32_t size = lesser(ws_.tiling.tokens, here.end - first);
      for (int32_t t = first; t < first + size; ++t)
        ws_.tokens[t] = {r, static_cast<int32_t>(kv_len - end + t), t == first ? size : 0};
    }
  }

  // It leaves out those whose tokens keep all of their candidates.
  template <class Visitor>
  ATTN_HD void for_each_group(Range tokens, const Visitor& visit) const {
    for (int32_t t = tokens.begin; t < tokens.end; ++t) {
      const Token token = ws_.tokens[t];
      Group group{token.request, t, token.group_size, token.position, 0};
      // Bad offsets may have mixed two requests' notes.
      const int32_t last = lesser(group.last_position(), p_.problem.max_kv_len - 1);
      if (group.tokens == 0 || last < 0) continue;
      const int32_t candidates = p_.problem.candidates_at(last);
      group.tiles = ceil_div(candidates, ws_.tiling.candidates);
      if (candidates > p_.problem.top_k) visit(group);
    }
  }

  ATTN_HD void deal(Range own) const {
    Sums next{tokens_.begin, 0};
    int32_t total = 0;
    for (int32_t other = 0; other < block_.threads; ++other) {
      if (other == block_.thread) next.tiles = total;
      if (other < block_.thread) next.groups += sums_[other].groups;
      total += sums_[other].tiles;
    }
    const int32_t share = ceil_div(total, ws_.tiling.workers);
    for_each_group(own, [&](const Group& group) {
      ws_.groups[next.groups] = group;
      for (int32_t w = ceil_div(next.tiles, share); w * share < next.tiles + group.tiles; ++w)
        shares_[w] = {next.groups, w * share - next.tiles, lesser(share, total - w * share), group};
      next = {next.groups + 1, next.tiles + group.tiles};
    });
  }

  const ScheduleParams& p_;
  const Workspace& ws_;
  Block block_;
  Sums* sums_;
  Range tokens_;
  Share* shares_;
};

ATTN_HD int32_t rounds_for(const Workspace& ws, int32_t tokens) {
  return ceil_div(tokens, ws.round_tokens);
}

}  // namespace attn::select
