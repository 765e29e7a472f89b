// The schedule's scratch: an entry for each request, and then one for each shared prefix, which is
// scheduled as one more prefill request.
//
// It holds nothing that is cheap to work out again, so that 4,096 requests fit in the shared memory
// of a Hopper SM.
#pragma once

#include "kernels/common/fault.h"
#include "kernels/schedule/block.h"
#include "kernels/schedule/request.h"
#include "kernels/schedule/rules.h"

namespace attn {

struct alignas(16) Entry {
  int32_t q_begin;
  int32_t q_len;  // 0: nothing to do.
  int32_t kv_len;
  int32_t kv_begin;

  Range stored;
  int32_t splits;  // That are fixed before the work is dealt out.
  int32_t cost;    // Decode: of each unit, in granules. Prefill: the keys of its longest tile.

  int64_t cost_begin;  // The cost of the decode units before it,
  int32_t first_unit;  // and their number.
  int32_t partial;     // Its first partial row.
};
// An odd number of 16-byte words, so that neighbours lie in different banks of shared memory.
static_assert(sizeof(Entry) % 32 == 16);

// What an entry needs only in a batch with trees, spans or shared prefixes.
struct alignas(16) Extras {
  Range spans;
  int32_t tree_len;
  int32_t prefix;  // The entry of the shared prefix that it merges with, or -1.
};

struct PrefixGroup {
  int32_t length;  // In positions.
  int32_t members;
  int32_t first_member;
};

// What the threads of a block tell each other.
struct Tally {
  int32_t unsound_offsets = 0;
  int32_t unsound_prefixes = 0;
  // From the first request of each kind to its last. Later steps skip the padding around them.
  Range decodes{INT32_MAX, 0};
  Range prefills{INT32_MAX, 0};
  int32_t token_end = 0;
  int32_t longest_decode = 0;
  int32_t longest_prefill = 0;
  int32_t odd_prefills = 0;  // Entries with an odd number of tiles.
  int32_t merges = 0;
  int32_t merge_rows = 0;
  int32_t merge_splits = 0;
};

class Ledger {
 public:
  ATTN_HD static int64_t bytes(int64_t requests, int64_t prefixes, bool extras) {
    const size_t entry = sizeof(Entry) + (extras ? sizeof(Extras) : 0) + 2 * sizeof(int32_t);
    return static_cast<int64_t>((requests + prefixes) * entry + prefixes * sizeof(PrefixGroup));
  }
  ATTN_HD static int64_t bytes(const ScheduleParams& p) {
    return bytes(p.num_requests, p.num_prefixes, has_extras(p));
  }
  ATTN_HD static bool has_extras(const ScheduleParams& p) {
    return p.num_prefixes > 0 || p.span_offsets != nullptr || p.masks.tree_mask != nullptr;
  }

  // `memory` has bytes(p), and is aligned like an Entry.
  ATTN_HD Ledger(const ScheduleParams& p, void* memory)
      : p_(p),
        entries_(static_cast<Entry*>(memory)),
        extras_(reinterpret_cast<Extras*>(entries_ + size())),
        lists_(reinterpret_cast<int32_t*>(extras_ + (has_extras(p) ? size() : 0))) {}

  ATTN_HD int32_t size() const { return p_.num_requests + p_.num_prefixes; }
  ATTN_HD Entry& operator[](int32_t e) const { return entries_[e]; }

  // Room for size() numbers each, which prefill uses.
  ATTN_HD int32_t* first_list() const { return lists_; }
  ATTN_HD int32_t* second_list() const { return lists_ + size(); }

  ATTN_HD PrefixGroup& group(int32_t g) const {
    return reinterpret_cast<PrefixGroup*>(second_list() + size())[g];
  }

  ATTN_HD void enter(int32_t e, const Item& item) const {
    entries_[e] = {item.q_begin, item.q_len, item.kv_len, item.kv_begin, item.stored};
    if (has_extras(p_)) extras_[e] = {item.spans, item.tree_len, -1};
  }

  ATTN_HD bool is_prefix(int32_t e) const { return p_.num_prefixes > 0 && e >= p_.num_requests; }

  ATTN_HD bool is_prefill(int32_t e) const {
    const Entry& entry = entries_[e];
    return is_prefix(e) ? entry.q_len > 0
                        : needs_prefill(p_.problem, p_.workspace, entry.q_len, entry.kv_len);
  }

  ATTN_HD int32_t prefix_of(int32_t e) const {
    return p_.num_prefixes > 0 ? extras_[e].prefix : -1;
  }
  ATTN_HD void set_prefix(int32_t e, int32_t prefix) const { extras_[e].prefix = prefix; }

  // The keys that its items divide among them.
  ATTN_HD Range keys(int32_t e) const {
    Range keys = entries_[e].stored;
    if (p_.problem.sparse() && !keys.empty())
      keys = list_places(p_.problem, entries_[e].kv_len - 1);
    if (prefix_of(e) >= 0) keys.begin = entries_[prefix_of(e)].stored.end;
    return keys;
  }

  // An item with all of its rows and keys.
  ATTN_HD Item whole(int32_t e) const {
    const Entry& entry = entries_[e];
    return {.request = is_prefix(e) ? group(e - p_.num_requests).first_member : e,
            .q_begin = entry.q_begin,
            .q_len = entry.q_len,
            .kv_len = entry.kv_len,
            .row_count = entry.q_len * p_.problem.group.value,
            .keys = keys(e),
            .partial = -1,
            .tree_len = has_extras(p_) ? extras_[e].tree_len : 0,
            .kv_begin = entry.kv_begin,
            .spans = has_extras(p_) ? extras_[e].spans : Range{},
            .stored = entry.stored};
  }

 private:
  const ScheduleParams& p_;
  Entry* entries_;
  Extras* extras_;
  int32_t* lists_;
};

// Fills in the requests' entries, and reports their faults. Sync before reading them or the tally.
template <class Block>
ATTN_HD void enter_requests(const Block& block, const ScheduleParams& p, const Ledger& ledger,
                            Tally& tally) {
  Tally own;
  ATTN_ROLLED
  for (int32_t r = block.thread(); r < p.num_requests; r += block.threads()) {
    const Request request = read_request(p, r);
    ledger.enter(r, request.item);
    if (ledger.is_prefill(r)) {
      own.prefills = {lesser(own.prefills.begin, r), r + 1};
    } else if (request.item.q_len > 0) {
      own.decodes = {lesser(own.decodes.begin, r), r + 1};
    }
    if (r == p.num_requests - 1) tally.token_end = request.q_end;
    if (request.fault == ATTN_FAULT_NONE) continue;
    report_fault(p.status, request.fault, r);
    if (!request.sound_offsets) block.max(&tally.unsound_offsets, 1);
  }
  const auto widen = [&](Range& all, Range part) {
    if (part.empty()) return;
    block.min(&all.begin, part.begin);
    block.max(&all.end, part.end);
  };
  widen(tally.decodes, own.decodes);
  widen(tally.prefills, own.prefills);
}

// Makes room for `count` merges of this one's size.
template <class Block>
ATTN_HD Merge* add_merges(const Block& block, const Workspace& ws, Tally& tally, const Merge& like,
                          int32_t count) {
  block.max(&tally.merge_rows, like.head_count * like.row_count);
  block.max(&tally.merge_splits, like.own.count + like.prefix.count);
  return ws.merges + block.add(&tally.merges, count);
}

}  // namespace attn
