// Schedules one round: notes its tokens, lists the groups that need scores, and gives each worker
// an equal run of their tiles.
#pragma once

#include "kernels/common/fault.h"
#include "kernels/select/params.h"

namespace attn::select {

// What a thread's tokens add to the round.
struct Sums {
  int32_t groups;
  int32_t tiles;  // With each group's cost.
  int32_t end;    // Of its requests' tokens.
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

  ATTN_HD void run() {
    const int32_t thread = block_.thread;
    if (tokens_.begin == 0 && thread == 0)
      *ws_.header = {ws_.signature, p_.q_offsets[p_.num_requests]};
    for (int32_t t = tokens_.begin + thread; t < tokens_.end; t += block_.threads)
      ws_.tokens[t] = {0, -1, 0, t};
    block_.sync();
    int32_t end = tokens_.begin;
    for (int32_t r = thread; r < p_.num_requests; r += block_.threads)
      end = greater(end, note_request(r));
    sums_[thread].end = end;
    block_.sync();
    // A decode step leaves most of a round to padding.
    for (int32_t other = 0; other < block_.threads; ++other) end = greater(end, sums_[other].end);
    tokens_.end = lesser(tokens_.end, end);
    for (int32_t t = tokens_.begin + thread; t < tokens_.end; t += block_.threads) drop_if_stray(t);
    Sums& own = sums_[thread];
    own.groups = own.tiles = 0;
    for_each_group(thread, [&](const Group& group) { ++own.groups, own.tiles += cost_of(group); });
    block_.sync();
    deal();
  }

 private:
  ATTN_HD int32_t cost_of(const Group& group) const { return ws_.tiling.group_cost + group.tiles; }

  // Returns where its tokens end, or 0 if it is at fault.
  ATTN_HD int32_t note_request(int32_t r) const {
    const int64_t begin = p_.q_offsets[r];
    const int64_t end = p_.q_offsets[r + 1];
    const int64_t kv_len = p_.kv_lens[r];
    attn_fault_kind fault = ATTN_FAULT_NONE;
    if (begin < 0 || end < begin || end > p_.problem.max_tokens) {
      fault = ATTN_FAULT_OFFSETS;
    } else if (end - begin > p_.problem.max_query_len) {
      fault = ATTN_FAULT_QUERY_LEN;
    } else if (kv_len < 0 || kv_len > p_.problem.max_kv_len) {
      fault = ATTN_FAULT_KV_LEN;
    }
    if (fault != ATTN_FAULT_NONE) {
      report_fault(p_.status, fault, r);
      return 0;
    }
    const Range here =
        intersection(tokens_, {static_cast<int32_t>(begin), static_cast<int32_t>(end)});
    for (int32_t first = here.begin; first < here.end; first += ws_.tiling.tokens) {
      const int32_t size = lesser(ws_.tiling.tokens, here.end - first);
      for (int32_t t = first; t < first + size; ++t)
        ws_.tokens[t] = {r, static_cast<int32_t>(kv_len - end + t), t == first ? size : 0, first};
    }
    return static_cast<int32_t>(end);
  }

  // Bad offsets may let another request take the first token of its group. Nothing then scores it,
  // and top-k must not read its ranks, which need not even stay the same from one read to the next.
  ATTN_HD void drop_if_stray(int32_t t) const {
    Token& token = ws_.tokens[t];
    if (token.group_size > 0) return;
    const Token& first = ws_.tokens[token.group_first];
    const int32_t place = t - token.group_first;
    if (place >= first.group_size || first.position + place != token.position) token.position = -1;
  }

  // Of those that start in a thread's tokens. It leaves out any that keep all of their candidates.
  template <class Visitor>
  ATTN_HD void for_each_group(int32_t thread, const Visitor& visit) const {
    const int32_t chunk = ceil_div(tokens_.size(), block_.threads);
    const int32_t first = tokens_.begin + thread * chunk;
    for (int32_t t = first; t < lesser(first + chunk, tokens_.end); ++t) {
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

  ATTN_HD void deal() const {
    int32_t place = tokens_.begin;
    int32_t total = 0;
    for (int32_t other = 0; other < block_.threads; ++other) {
      place += other < block_.thread ? sums_[other].groups : 0;
      total += sums_[other].tiles;
    }
    for_each_group(block_.thread, [&](const Group& group) { ws_.groups[place++] = group; });
    const int32_t length = ceil_div(total, ws_.tiling.workers);
    for (int32_t w = block_.thread; w < ws_.tiling.workers; w += block_.threads)
      shares_[w] = share_of(intersection({w * length, (w + 1) * length}, {0, total}));
  }

  // The groups lie end to end, each with its cost and then its tiles.
  ATTN_HD Share share_of(Range stretch) const {
    Share share{};
    if (stretch.empty()) return share;
    int32_t place = tokens_.begin;
    int32_t at = 0;
    int32_t owner = 0;
    for (; at + sums_[owner].tiles <= stretch.begin; ++owner) {
      place += sums_[owner].groups;
      at += sums_[owner].tiles;
    }
    for_each_group(owner, [&](const Group& group) {
      const int32_t begin = at + ws_.tiling.group_cost;
      const int32_t first = greater(stretch.begin, begin);
      if (at <= stretch.begin) share = {place, first - begin, stretch.end - first, group};
      ++place;
      at += cost_of(group);
    });
    return share;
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
