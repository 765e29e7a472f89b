// Shared prefixes. A group's queries lie next to each other, so its prefix becomes one prefill
// request with all of them. Each member then decodes only its own keys, and merges the two.
#pragma once

#include "kernels/schedule/ledger.h"

namespace attn {
namespace detail {

template <class Block>
ATTN_HD void open_groups(const Block& block, const ScheduleParams& p, Tally& tally) {
  for (int32_t g = block.thread(); g < p.num_prefixes; g += block.threads()) {
    const Range members{p.prefix_offsets[g], p.prefix_offsets[g + 1]};
    if (members.begin < 0 || members.end < members.begin || members.end > p.num_requests ||
        p.prefix_lens[g] < 0) {
      report_fault(p.status, ATTN_FAULT_PREFIX, clamped(members.begin, 0, p.num_requests));
      block.max(&tally.unsound_prefixes, 1);
    }
    p.workspace.prefix_groups[g] = {p.prefix_lens[g], 0, INT32_MAX};
  }
}

// Shortens each group's prefix to what all of its queries see.
template <class Block>
ATTN_HD void join_groups(const Block& block, const ScheduleParams& p, Entry* ledger) {
  for (int32_t r = block.thread(); r < p.num_requests; r += block.threads()) {
    const Item& item = ledger[r].whole;
    const int32_t g =
        count_while(p.num_prefixes + 1, [&](int32_t i) { return p.prefix_offsets[i] <= r; }) - 1;
    if (g < 0 || g == p.num_prefixes || item.q_len == 0) continue;
    PrefixGroup& group = p.workspace.prefix_groups[g];
    const bool fits = !ledger[r].is_prefill && !item.keys.empty();
    block.min(&group.length, fits ? item.kv_len - greater(item.q_len, item.tree_len) : 0);
    block.min(&group.first_member, r);
    block.add(&group.members, 1);
    ledger[r].prefix = p.num_requests + g;
  }
}

ATTN_HD Entry prefix_entry(const ScheduleParams& p, int32_t g) {
  const PrefixGroup group = p.workspace.prefix_groups[g];
  Entry entry{};
  entry.prefix = -1;
  const int32_t keys = p.problem.shard.keys_before(greater(group.length, 0));
  if (group.members < 2 || keys < kMinPrefixKeys) return entry;
  Item& item = entry.whole;
  const auto q_begin = static_cast<int32_t>(p.q_offsets[p.prefix_offsets[g]]);
  const auto q_len = static_cast<int32_t>(p.q_offsets[p.prefix_offsets[g + 1]]) - q_begin;
  // A request that was left out for its length may lie among the members.
  if (q_len > int64_t{group.members} * decode_query_limit(p.problem, p.workspace)) return entry;
  item.request = group.first_member;
  item.q_begin = q_begin;
  item.q_len = q_len;
  item.kv_len = group.length + q_len;  // Puts every query after the prefix.
  item.row_count = q_len * p.problem.group.value;
  item.keys = item.stored = {0, keys};
  entry.is_prefill = true;
  return entry;
}

}  // namespace detail

// Adds an entry for each group to the ledger, and returns the ledger's new length.
template <class Block>
ATTN_HD int32_t enter_prefixes(const Block& block, const ScheduleParams& p, Entry* ledger,
                               Tally& tally) {
  if (p.num_prefixes == 0) return p.num_requests;
  detail::open_groups(block, p, tally);
  block.sync();
  if (tally.unsound_prefixes != 0 || !follows_prefix_hints(p.problem, p.workspace)) {
    return p.num_requests;
  }
  detail::join_groups(block, p, ledger);
  block.sync();
  for (int32_t g = block.thread(); g < p.num_prefixes; g += block.threads()) {
    ledger[p.num_requests + g] = detail::prefix_entry(p, g);
  }
  block.sync();
  for (int32_t r = block.thread(); r < p.num_requests; r += block.threads()) {
    Entry& member = ledger[r];
    if (member.prefix < 0) continue;
    const Entry& prefix = ledger[member.prefix];
    if (prefix.is_prefill) {
      member.whole.keys.begin = prefix.whole.keys.end;
    } else {
      member.prefix = -1;
    }
  }
  block.sync();
  return p.num_requests + p.num_prefixes;
}

}  // namespace attn
