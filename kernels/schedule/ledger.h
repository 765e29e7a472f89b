// The schedule's first step: reads and checks each request, and notes it in a ledger.
//
// The schedule is written for a Block of cooperating threads: a GPU block, or one host thread.
//   block.thread(), block.threads(), block.sync()
//   block.add(&x, n), block.min(&x, n), block.max(&x, n)   atomic; add returns the old value
//   block.scan(sums, total)   all threads call it; returns `total` plus the sums of lower threads,
//                             then adds everyone's to `total`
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
  int64_t cost_begin;

  int32_t first_item;  // Prefill.
  int32_t longest;     // The keys of its longest tile.

  // An odd number of 16-byte words, so that neighbours lie in different banks of shared memory.
  int32_t unused[4];
};
static_assert(sizeof(Entry) % 32 == 16);

struct PrefixGroup {
  int32_t length;  // In positions.
  int32_t members;
  int32_t first_member;
};

// Several numbers for one block.scan.
template <int N>
struct Sums {
  int64_t of[N] = {};
};

// What the threads of a block tell each other.
struct Tally {
  int32_t unsound_offsets;
  int32_t unsound_prefixes;
  int32_t has_prefill;
  int32_t longest_prefill;
  int32_t merges;
  int32_t merge_rows;
  int32_t merge_splits;
};

// How many of the first `count` integers pass `test`, which holds up to some point and then fails.
template <class Test>
ATTN_HD int32_t count_while(int32_t count, Test test) {
  int32_t low = 0;
  while (low < count) {
    const int32_t middle = (low + count) / 2;
    if (test(middle)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

template <class Block>
ATTN_HD void add_merge(const Block& block, const Workspace& ws, Tally& tally, const Merge& merge) {
  ws.merges[block.add(&tally.merges, 1)] = merge;
  block.max(&tally.merge_rows, merge.head_count * merge.row_count);
  block.max(&tally.merge_splits, merge.own.count + merge.prefix.count);
}

namespace detail {

ATTN_HD attn_fault_kind read_keys(const ScheduleParams& p, Item& item) {
  const int32_t r = item.request;
  int64_t room = INT32_MAX;
  if (p.kv_offsets) {
    const int64_t begin = p.kv_offsets[r];
    const int64_t end = p.kv_offsets[r + 1];
    if (begin < 0 || end < begin || end > INT32_MAX) return ATTN_FAULT_OFFSETS;
    item.kv_begin = static_cast<int32_t>(begin);
    room = end - begin;
  }
  const int64_t length = p.kv_lens ? p.kv_lens[r] : room;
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
    if (entry.is_prefill) block.max(&tally.has_prefill, 1);
    if (fault == ATTN_FAULT_NONE && !detail::read_masks(p, item)) fault = ATTN_FAULT_MASK;
    if (fault == ATTN_FAULT_NONE) item.stored = keys_for(problem, p.masks, item, {0, item.q_len});
    item.keys = item.stored;
    if (problem.sparse() && !item.stored.empty()) {
      item.keys = {0, problem.top_k * problem.block_size.value};
    }
  }
  if (fault != ATTN_FAULT_NONE) report_fault(p.status, fault, r);
  return entry;
}

}  // namespace attn
