// Finds an item's K and V rows in memory, one tile of keys at a time.
#pragma once

#include "kernels/common/key_list.h"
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
  KeyWalk(const RunParams& p, const Item& item, Range heads)
      : p_(p),
        item_(item),
        heads_(heads),
        row_(table_row(p, item)),
        list_(p, item, heads.begin),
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

  std::span<const ListedRow> found() const { return std::span(tile().found).first(tile().count); }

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
    std::array<ListedRow, kTileKeys> found;
    HeadRows rows;  // Of head 0.
  };

  const Tile& tile() const { return tiles_[current_]; }
  Tile& following() { return tiles_[1 - current_]; }

  std::pair<int32_t, ListedRow> key_at(int32_t index) const {
    if (!p_.problem.sparse()) return {index, {find_slot(p_, item_.request, row_, index)}};
    const KeyLookup lookup = list_.look_up(p_, item_, index);
    return {lookup.key, KeyList::row(p_, item_, lookup)};
  }

  void find(Tile& tile) {
    int32_t count = 0;
    for (; count < kTileKeys && index_ < list_.end(); ++index_) {
      const auto [key, found] = key_at(index_);
      const Slot slot = found.slot;
      if (!slot.valid()) continue;
      tile.keys[count] = key;
      tile.found[count] = found;
      tile.rows.k[count] = found.cache(p_).k.at(slot, 0);
      tile.rows.v[count] = found.cache(p_).v.at(slot, 0);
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
  TableRow row_;
  KeyList list_;

  int32_t index_;  // The next of item.keys.
  std::array<Tile, 2> tiles_;
  int32_t current_ = 0;
};

}  // namespace attn::cpu
