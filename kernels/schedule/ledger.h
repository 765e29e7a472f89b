// The schedule's first step: reads and checks each request, and notes it in a ledger.
//
// The schedule is written for a Block of cooperating threads: a GPU block, or one host thread.
//   block.thread(), block.threads(), block.sync()
//   block.add(&x, n), block.min(&x, n), block.max(&x, n)   atomic; add returns the old value
//   block.publish()   after a sync, makes what the block has stored visible to the next kernel
//   block.scan(n, weigh, place)   for each i below n calls weigh(i), and then place(i, before) with
//                                 the Sums of all lower i; syncs, and returns the total
//
// One SM is slow to store many items, so several blocks may work out the same schedule.
//   block.stores(i)   whether this one stores item i
//   block.leads()     whether it stores all else
#pragma once

#include "kernels/common/fault.h"
#include "kernels/common/mask.h"
#include "kernels/common/params.h"
#include "kernels/schedule/rules.h"

namespace attn {

// A request, or after the requests a shared prefix, which is scheduled as one more prefill request.
struct Entry {
  Item whole;  // All rows and keys. No rows: nothing to do.
  bool is_prefill;
  int32_t prefix;   // The entry of the shared prefix that it merges with, or -1.
  int32_t tiles;    // Of rows.
  int32_t splits;   // That are fixed before the work is dealt out.
  int32_t partial;  // Its first partial row.

  int32_t first_unit;  // Decode.
  int32_t unit_cost;
  int64_t cost_begin;

  int32_t first_item;  // Prefill.
  int32_t longest;     // The keys of its longest tile.

  // An odd number of 16-byte words, so that neighbours lie in different banks of shared memory.
  int32_t unused[2];
};
static_assert(sizeof(Entry) % 32 == 16);

struct PrefixGroup {
  int32_t length;  // In positions.
  int32_t members;
  int32_t first_member;
};

// Up to three numbers for one block.scan.
struct alignas(16) Sums {
  int64_t large = 0;
  int32_t first = 0;
  int32_t second = 0;

  ATTN_HD void operator+=(const Sums& more) {
    large += more.large;
    first += more.first;
    second += more.second;
  }
};

// What the threads of a block tell each other.
struct Tally {
  int32_t unsound_offsets;
  int32_t unsound_prefixes;
  int32_t token_end;
  int32_t has_decode;
  int32_t has_prefill;
  int32_t longest_decode;
  int32_t longest_prefill;
  int32_t merges;
  int32_t merge_rows;
  int32_t merge_splits;
};

// How many of the first `count` integers pass `test`, which holds up to some point and then fails.
template <class Test>
ATTN_HD int32_t count_while(int32_t count, Test test) {
  // Three tests at a time, which a GPU overlaps.
  int32_t low = 0;
  while (count > 0) {
    const int32_t step = (count + 3) / 4;
    int32_t passed = 0;
    for (int32_t i = 1; i < 4; ++i) {
      passed += static_cast<int32_t>(i * step <= count) &
                static_cast<int32_t>(test(low + lesser(i * step, count) - 1));
    }
    low += passed * step;
    count = passed == 3 ? count - 3 * step : lesser(step - 1, count - passed * step);
  }
  return low;
}

// Makes room for `count` merges of this one's size.
template <class Block>
ATTN_HD Merge* add_merges(const Block& block, const Workspace& ws, Tally& tally, const Merge& like,
                          int32_t count) {
  block.max(&tally.merge_rows, like.head_count * like.row_count);
  block.max(&tally.merge_splits, like.own.count + like.prefix.count);
  return ws.merges + block.add(&tally.merges, count);
}

// This thread's number when they are counted from the middle of the block, so that it can do a
// second job while the lowest threads do the first.
template <class Block>
ATTN_HD int32_t thread_from_middle(const Block& block) {
  return (block.thread() + block.threads() / 2) % block.threads();
}

namespace detail {

ATTN_HD attn_fault_kind read_keys(const ScheduleParams& p, Item& item) {
  const int32_t r = item.request;
  const int64_t given = p.kv_lens ? p.kv_lens[r] : 0;
  int64_t room = INT32_MAX;
  if (p.kv_offsets) {
    const int64_t begin = p.kv_offsets[r];
    const int64_t end = p.kv_offsets[r + 1];
    if (begin < 0 || end < begin || end > INT32_MAX) return ATTN_FAULT_OFFSETS;
    item.kv_begin = static_cast<int32_t>(begin);
    room = end - begin;
  }
  const int64_t length = p.kv_lens ? given : room;
  if (length < 0 || length > p.problem.max_kv_len ||
      p.problem.shard.keys_before(static_cast<int32_t>(length)) > room) {
    return ATTN_FAULT_KV_LEN;
  }
  item.kv_len = static_cast<int32_t>(length);
  return ATTN_FAULT_NONE;
}

ATTN_HD bool read_masks(const ScheduleParams& p, Item& item) {
  const int32_t r = item.request;
  if (p.span_offsets != nullptr) {
    const Range spans{p.span_offsets[r], p.span_offsets[r + 1]};
    if (spans.begin < 0 || spans.end < spans.begin || spans.end > p.num_spans) return false;
    item.spans = spans;
  }
  if (p.masks.tree_mask == nullptr) return true;
  const int32_t length = p.tree_lens != nullptr ? p.tree_lens[r] : item.q_len;
  if (length == 0) return true;
  if (length < item.q_len || length > lesser(p.problem.max_tree_len, item.kv_len) ||
      item.q_begin + item.q_len > p.tree_mask_rows) {
    return false;
  }
  bool sound = true;
  for (int32_t t = 0; p.masks.tree_positions != nullptr && t < length; ++t) {
    const int32_t position = p.masks.tree_positions[int64_t{r} * p.problem.max_tree_len + t];
    sound &= position >= 0 && position <= kMaxKvLen;
  }
  item.tree_len = sound ? length : 0;
  return sound;
}

}  // namespace detail

// A request with a bad length or mask sees no keys. One with too many queries is left out.
template <class Block>
ATTN_HD Entry read_request(const Block& block, const ScheduleParams& p, Tally& tally, int32_t r) {
  const Problem& problem = p.problem;
  Entry entry{};
  entry.prefix = -1;
  Item& item = entry.whole;
  item.request = r;
  item.partial = -1;

  const int64_t begin = p.q_offsets[r];
  const int64_t end = p.q_offsets[r + 1];
  attn_fault_kind fault = detail::read_keys(p, item);
  if (begin < 0 || end < begin || end > problem.max_tokens) {
    fault = ATTN_FAULT_OFFSETS;
    block.max(&tally.unsound_offsets, 1);
  } else if (end - begin > problem.max_query_len) {
    fault = ATTN_FAULT_QUERY_LEN;
  } else if (end > begin) {
    item.q_begin = static_cast<int32_t>(begin);
    item.q_len = static_cast<int32_t>(end - begin);
    item.row_count = item.q_len * problem.group.value;
    entry.is_prefill = item.q_len > decode_query_limit(problem, p.workspace);
    block.max(&tally.has_prefill, entry.is_prefill ? 1 : 0);
    block.max(&tally.has_decode, entry.is_prefill ? 0 : 1);
    if (fault == ATTN_FAULT_NONE && !detail::read_masks(p, item)) fault = ATTN_FAULT_MASK;
    if (fault == ATTN_FAULT_NONE) item.stored = keys_for(problem, p.masks, item, {0, item.q_len});
    item.keys = item.stored;
    if (problem.sparse() && !item.stored.empty()) {
      item.keys = {0, problem.top_k * problem.block_size.value};
    }
  }
  if (r == p.num_requests - 1) tally.token_end = static_cast<int32_t>(end);
  if (fault != ATTN_FAULT_NONE) report_fault(p.status, fault, r);
  return entry;
}

}  // namespace attn
