// The keys of one token of a sparse plan, as one list. An item's `keys` count its places:
//
//   places below window_keys   the window of the cache, which ends at the token's own position
//   the rest                   the selected blocks laid end to end, or with no top_k every visible
//                              entry. They lie in the extra cache, if the plan has one.
//
// A place leads to its row through two loads: its entry in block_indices, and then that in a page
// table. A kernel that reads ahead takes the three steps a tile apart, as none waits for the load
// that it starts.
#pragma once

#include "kernels/common/paging.h"

namespace attn {

// A key whose page may still be on its way from memory.
struct KeyLookup {
  int32_t key = -1;  // -1: none. It is a slot where the list gives those.
  bool extra = false;
  PendingEntry entry;
};

struct ListedRow {
  Slot slot;  // Invalid if the place has no key, or a bad one.
  bool extra = false;

  ATTN_HD const KvView& cache(const RunParams& p) const { return extra ? p.extra_kv : p.kv; }
};

class KeyList {
 public:
  KeyList() = default;

  // It reads index_lens, which an earlier kernel may write: wait for that first.
  ATTN_HD KeyList(const RunParams& p, const Item& item, int32_t head) : end_(item.keys.end) {
    const Problem& problem = p.problem;
    if (problem.top_k == 0) return;
    indices_ = selected_blocks(p, item, head);
    if (!p.index_lens) return;
    const int32_t given = *p.index_lens.at<int32_t>(item.q_begin + token_of(p, item), head);
    const int32_t length = clamped(given, 0, problem.top_k);
    if (length != given && !item.keys.empty())
      report_fault(p.status, ATTN_FAULT_BLOCK, item.request);
    end_ = lesser(end_, problem.window_keys + length * problem.block_size.value);
  }

  // No place from here on has a key. It may lie before the item's first.
  ATTN_HD int32_t end() const { return end_; }

  // Step 1: what the list says at a place.
  ATTN_HD int32_t entry(const RunParams& p, const Item& item, int32_t place) const {
    if (place >= end_) return -1;
    const int32_t index = place - p.problem.window_keys;
    if (index < 0) return greater(position_of(p, item) + 1 + index, -1);
    return p.problem.top_k > 0 ? indices_[p.problem.block_size.quotient(index)] : index;
  }

  // -1 for padding, and for a key that the token does not see. Where the plan lists_positions,
  // trees and spans may hide more.
  ATTN_HD static int32_t key(const RunParams& p, const Item& item, int32_t place, int32_t entry) {
    const Problem& problem = p.problem;
    if (problem.lists_positions()) return selected_key(p, item, item.stored, entry, place);
    if (entry < -1) report_fault(p.status, ATTN_FAULT_BLOCK, item.request);
    const bool unmasked = place < problem.window_keys || problem.indices_are_slots;
    const bool seen = unmasked || entry < problem.entries_at(position_of(p, item));
    return seen ? greater(entry, -1) : -1;
  }

  // Step 2.
  ATTN_HD static KeyLookup look_up(const RunParams& p, const Item& item, int32_t place,
                                   int32_t entry) {
    const Problem& problem = p.problem;
    KeyLookup found{key(p, item, place, entry), problem.has_extra && place >= problem.window_keys};
    if (found.key < 0) return found;
    const int32_t column = page_size(p, found).quotient(found.key);
    if (is_slot(p, found)) {
      found.entry = PendingEntry(column);
    } else if (found.extra) {
      found.entry = PendingEntry(p.extra_table, table_row(p.extra_table, item.request), column);
    } else {
      found.entry = PendingEntry(p, table_row(p, item), found.key);
    }
    return found;
  }

  // Step 3. It reports a bad page or slot.
  ATTN_HD static ListedRow row(const RunParams& p, const Item& item, const KeyLookup& found) {
    ListedRow listed{{}, found.extra};
    if (found.key < 0) return listed;
    const int64_t page = found.entry.page();
    if (static_cast<uint64_t>(page) < static_cast<uint32_t>(listed.cache(p).num_pages)) {
      listed.slot = {static_cast<int32_t>(page), p.problem.paged
                                                     ? page_size(p, found).remainder(found.key)
                                                     : item.kv_begin + found.key};
    } else if (is_slot(p, found)) {
      report_fault(p.status, ATTN_FAULT_SLOT, item.request);
    } else {
      report_bad_slot(p, item.request);
    }
    return listed;
  }

  ATTN_HD KeyLookup look_up(const RunParams& p, const Item& item, int32_t place) const {
    return look_up(p, item, place, entry(p, item, place));
  }

 private:
  ATTN_HD static int32_t token_of(const RunParams& p, const Item& item) {
    return p.problem.group.quotient(item.row_begin);
  }

  ATTN_HD static int32_t position_of(const RunParams& p, const Item& item) {
    return item.kv_len - item.q_len + token_of(p, item);
  }

  ATTN_HD static bool is_slot(const RunParams& p, const KeyLookup& found) {
    return p.problem.indices_are_slots && found.extra == p.problem.has_extra;
  }

  ATTN_HD static const Divisor& page_size(const RunParams& p, const KeyLookup& found) {
    return found.extra ? p.problem.extra_page_size : p.problem.page_size;
  }

  const int32_t* indices_ = nullptr;
  int32_t end_ = 0;
};

}  // namespace attn
