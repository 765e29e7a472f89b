// Finds an item's K and V rows in memory, one tile of one head at a time.
#pragma once

#include "kernels/common/paging.h"
#include "kernels/cpu/float_rows.h"

#include <algorithm>
#include <array>

namespace attn::cpu {

// Up to kTileKeys keys, and their rows for one head. Keys that hold no data are left out: a bad
// page, or padding among selected blocks. Past `count` the lists repeat their last row.
struct KeyTile {
  int32_t head = 0;
  int32_t count = 0;
  std::array<int32_t, kTileKeys> keys;  // Rising, unless the plan is sparse.
  RowList k;
  RowList k_rope;
  RowList v;
};

// Visits all `heads` of a tile before the next tile: they share its page lookups and, in most
// layouts, its memory pages. A sparse item takes one head.
class KeyWalk {
 public:
  // `visible` bounds the keys of a sparse item.
  KeyWalk(const RunParams& p, const Item& item, Range heads, Range visible)
      : p_(p),
        item_(item),
        heads_(heads),
        visible_(visible),
        row_(table_row(p, item)),
        index_(item.keys.begin),
        head_(heads.end) {}

  // False at the end.
  bool next(KeyTile& tile) {
    if (head_ == heads_.end) {
      find_slots();
      if (count_ == 0) return false;
      head_ = heads_.begin;
    }
    tile.head = head_++;
    tile.count = count_;
    tile.keys = keys_;
    list_rows(p_.kv.k, tile.head, tile.k);
    list_rows(p_.kv.v, tile.head, tile.v);
    if (p_.kv.k_rope) list_rows(p_.kv.k_rope, tile.head, tile.k_rope);
    return true;
  }

 private:
  int32_t key_at(int32_t index) const {
    if (!p_.problem.sparse()) return index;
    const int32_t* blocks = selected_blocks(p_, item_, heads_.begin);
    return selected_key(p_, item_, visible_, blocks[p_.problem.block_size.quotient(index)], index);
  }

  void find_slots() {
    for (count_ = 0; count_ < kTileKeys && index_ < item_.keys.end; ++index_) {
      const int32_t key = key_at(index_);
      if (key < 0) continue;
      keys_[count_] = key;
      slots_[count_] = find_slot(p_, item_.request, row_, key);
      if (slots_[count_].valid()) ++count_;
    }
  }

  void list_rows(const Pages pages, int32_t head, RowList& rows) const {
    for (int32_t n = 0; n < count_; ++n) rows[n] = pages.at(slots_[n], head);
    std::fill(rows.begin() + count_, rows.end(), rows[count_ - 1]);
  }

  const RunParams& p_;
  const Item& item_;
  Range heads_;
  Range visible_;
  TableRow row_;

  int32_t index_;  // The next of item.keys.
  int32_t head_;
  int32_t count_ = 0;
  std::array<int32_t, kTileKeys> keys_{};
  std::array<Slot, kTileKeys> slots_;
};

}  // namespace attn::cpu
