// Finds an item's K and V rows in memory, one tile of keys at a time.
#pragma once

#include "kernels/common/paging.h"
#include "kernels/cpu/float_rows.h"

#include <algorithm>
#include <array>
#include <span>

namespace attn::cpu {

// A tile's rows for one head. Past the tile's keys, a list repeats its last row.
struct HeadRows {
  RowList k;
  RowList k_rope;
  RowList v;
};

// A tile has up to kTileKeys keys, and serves all `heads`: they share its page lookups and, in most
// layouts, its memory pages. A sparse item takes one head. Keys that hold no data are left out: a
// bad page, or padding among selected blocks.
class KeyWalk {
 public:
  // `visible` bounds the keys of a sparse item.
  KeyWalk(const RunParams& p, const Item& item, Range heads, Range visible)
      : p_(p),
        item_(item),
        heads_(heads),
        visible_(visible),
        row_(table_row(p, item)),
        index_(item.keys.begin) {
    find(following());
  }

  // Moves to the next tile, or at first to the first. False at the end.
  bool advance() {
    current_ = 1 - current_;
    find(following());
    return tile().count > 0;
  }

  // Rising, unless the plan is sparse.
  std::span<const int32_t> keys() const { return std::span(tile().keys).first(tile().count); }

  std::span<const Slot> slots() const { return std::span(tile().slots).first(tile().count); }

  void list(int32_t head, HeadRows& rows) const { list(tile(), head, rows); }

  // The rows that come after those of `head`. False if there are none.
  bool list_ahead(int32_t head, HeadRows& rows) const {
    const bool last = head + 1 == heads_.end;
    const Tile& next = tiles_[last ? 1 - current_ : current_];
    if (next.count > 0) list(next, last ? heads_.begin : head + 1, rows);
    return next.count > 0;
  }

 private:
  struct Tile {
    int32_t count = 0;
    std::array<int32_t, kTileKeys> keys;
    std::array<Slot, kTileKeys> slots;
    HeadRows rows;  // Of head 0.
  };

  const Tile& tile() const { return tiles_[current_]; }
  Tile& following() { return tiles_[1 - current_]; }

  int32_t key_at(int32_t index) const {
    if (!p_.problem.sparse()) return index;
    const int32_t* blocks = selected_blocks(p_, item_, heads_.begin);
    return selected_key(p_, item_, visible_, blocks[p_.problem.block_size.quotient(index)], index);
  }

  void find(Tile& tile) {
    int32_t count = 0;
    for (; count < kTileKeys && index_ < item_.keys.end; ++index_) {
      const int32_t key = key_at(index_);
      const Slot slot = key < 0 ? Slot{} : find_slot(p_, item_.request, row_, key);
      if (!slot.valid()) continue;
      tile.keys[count] = key;
      tile.slots[count] = slot;
      tile.rows.k[count] = p_.kv.k.at(slot, 0);
      tile.rows.v[count] = p_.kv.v.at(slot, 0);
      tile.rows.k_rope[count++] = p_.kv.k_rope ? p_.kv.k_rope.at(slot, 0) : nullptr;
    }
    tile.count = count;
    if (count == 0) return;
    for (RowList* rows : {&tile.rows.k, &tile.rows.k_rope, &tile.rows.v}) {
      std::fill(rows->begin() + count, rows->end(), (*rows)[count - 1]);
    }
  }

  static void shift(const RowList& from, int64_t bytes, RowList& to) {
    std::ranges::transform(from, to.begin(), [bytes](const char* row) { return row + bytes; });
  }

  void list(const Tile& tile, int32_t head, HeadRows& rows) const {
    shift(tile.rows.k, head * p_.kv.k.head_stride, rows.k);
    shift(tile.rows.v, head * p_.kv.v.head_stride, rows.v);
    if (p_.kv.k_rope) shift(tile.rows.k_rope, head * p_.kv.k_rope.head_stride, rows.k_rope);
  }

  const RunParams& p_;
  const Item& item_;
  Range heads_;
  Range visible_;
  TableRow row_;

  int32_t index_;  // The next of item.keys.
  std::array<Tile, 2> tiles_;
  int32_t current_ = 0;
};

}  // namespace attn::cpu
