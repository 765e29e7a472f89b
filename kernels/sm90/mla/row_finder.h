// Finds the rows of each tile for a loading warpgroup whose four warps work together. A key leads
// to its row through a chain of loads: its entry in a sparse list, then that in the page table.
// Each link is read a turn before the next needs it.
#pragma once

#include "kernels/sm90/mla/assignment.h"

namespace attn::sm90::mla {

// It finds two tiles at a time. Each eight neighbouring lanes share four rows of a tile, kRowStep
// apart: four of them find those of an even tile, and four those of the next.
template <bool kSparse>
class RowFinder {
 public:
  static constexpr int kRows = 4;
  static constexpr int kRowStep = kKeys / kRows;

  ATTN_DEVICE static int first_row() { return thread_id() / 8; }
  ATTN_DEVICE static int own_row() { return first_row() + thread_id() % kRows * kRowStep; }

  ATTN_DEVICE static bool finds(int tile) { return thread_id() / kRows % 2 == tile % 2; }

  // What the lane that finds the nth of this lane's rows of a tile has for `value`.
  template <class T>
  ATTN_DEVICE static T of_row(T value, int tile, int n) {
    return from_lane(value, (lane_id() & -2 * kRows) + tile % 2 * kRows + n);
  }

  ATTN_DEVICE RowFinder(const RunParams& p, const Item& item, int head)
      : p_(p),
        item_(item),
        head_(head),
        place_(item.keys.begin + own_row() + (finds(1) ? kKeys : 0)) {
    if constexpr (kSparse) {
      list_ = KeyList(p, item, head);
    } else {
      table_ = table_row(p, item);
    }
    tiles_ = uniform(tiles_in({item.keys.begin, kSparse ? list_.end() : item.keys.end}));
    entry_ = entry_at(place_);
    look_ahead();
  }

  ATTN_DEVICE int tiles() const { return tiles_; }

  // This lane's row in the next two tiles. It reports a bad one.
  ATTN_DEVICE ListedRow next() const {
    ListedRow found;
    if constexpr (kSparse) {
      found = KeyList::row(p_, item_, lookup_);
    } else if (lookup_.key >= 0) {
      found.slot = slot_in(p_, item_.request, table_, lookup_.key, lookup_.entry.page());
    }
    return found;
  }

  // Moves on by two tiles. In a list that is slow, so a caller first starts the awaited copies.
  ATTN_DEVICE void look_ahead() {
    if constexpr (kSparse) {
      lookup_ = KeyList::look_up(p_, item_, place_, entry_);
    } else {
      lookup_.key = entry_;
      if (entry_ >= 0) lookup_.entry = PendingEntry(p_, table_, entry_);
    }
    place_ += 2 * kKeys;
    entry_ = entry_at(place_);  // Last, or ptxas would wait for it along with the entry before.
  }

  // Null if there is no such row.
  ATTN_DEVICE const char* bytes_of(const ListedRow& found) const {
    return found.slot.valid() ? found.cache(p_).k.at(found.slot, head_) : nullptr;
  }

 private:
  ATTN_DEVICE int32_t entry_at(int place) const {
    if constexpr (kSparse) return list_.entry(p_, item_, place);
    return place < item_.keys.end ? place : -1;
  }

  const RunParams& p_;
  const Item& item_;
  int head_;
  int tiles_;
  KeyList list_;    // Of a sparse item.
  TableRow table_;  // Of any other.

  KeyLookup lookup_;  // For the next two tiles.
  int place_;         // In the two after those.
  int32_t entry_;     // What the list says there.
};

}  // namespace attn::sm90::mla
