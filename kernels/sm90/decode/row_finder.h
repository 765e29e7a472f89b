// Finds each row of a warp's tiles, for any pages and any list.
//
// An SM's loads return in order, so while memory is saturated any one takes microseconds. A tile's
// page table entries are therefore fetched with the tile that uses the same stage before it.
#pragma once

#include "kernels/sm90/decode/gang.h"

namespace attn::sm90::decode {

// A lane's row of a tile.
struct FoundRow {
  int item;
  int key;
  Slot slot;
  bool is_real;
};

template <class C>
class RowFinder {
 public:
  ATTN_DEVICE RowFinder(const RunParams& p, Shared<C>& shared, const Gang<C>& gang, int items)
      : p_(p),
        shared_(shared),
        gang_(gang),
        items_(items),
        item_(gang.index),
        keys_(shared.items[gang.index].keys) {}

  // Queues this warp's tile of the next step, and starts to fetch its pages.
  ATTN_DEVICE void look_up(int stage) {
    const int first = keys_.begin + gang_.rank * C::kTileKeys;
    const int index = first + lane_id() % C::kTileKeys;
    int key = C::is_sparse(p_.problem) && first < keys_.end ? sparse_key(first, index) : index;
    key = index < keys_.end ? key : -1;
    const int item = lesser(item_, items_ - 1);
#pragma unroll
    for (int n = 1; n < C::kStages; ++n) queue_[n - 1] = queue_[n];
    queue_[C::kStages - 1] = {item, key};

    const TableRow table = shared_.table_rows[item];
    const int column = p_.problem.page_size.quotient(key);
    const bool listed = key >= 0 && column < table.size;
    const bool fetched = listed && p_.problem.paged;
    const IndexArray& pages = p_.table.pages;
    const char* entry =
        static_cast<const char*>(pages.data) + ((table.begin + column) << (pages.wide ? 3 : 2));
    int64_t* page = &shared_.pages[warp()][stage][lane_id()];
    if (!fetched) *page = listed ? 0 : -1;
    copy_word<8>(page, entry, fetched && pages.wide);
    copy_word<4>(page, entry, fetched && !pages.wide);

    keys_.begin += gang_.step_keys();
    if (!keys_.empty()) return;
    item_ += gang_.count;
    keys_ = item_ < items_ ? shared_.items[item_].keys : Range{};
  }

  // Of the oldest tile in the queue, once its pages have come.
  ATTN_DEVICE FoundRow take(int stage) {
    const auto [item, key] = queue_[0];
    const int64_t page = shared_.pages[warp()][stage][lane_id()];
    const Slot slot = checked_slot(p_, shared_.table_rows[item], key,
                                   p_.table.pages.wide ? page : static_cast<int32_t>(page));
    if (key >= 0 && !slot.valid()) bad_item_ = lesser(bad_item_, item);
    return {item, key, slot, slot.valid()};
  }

  ATTN_DEVICE void report_faults() const {
    if (bad_item_ < items_) report_bad_slot(p_, shared_.items[bad_item_].request);
  }

 private:
  struct Queued {
    int item = 0;
    int key = -1;
  };

  ATTN_DEVICE static int warp() { return thread_id() / kLanes; }

  // The key at `index` of the present sparse item. The lanes keep 32 of its block indices.
  ATTN_DEVICE int sparse_key(int first, int index) {
    const Item& item = shared_.items[item_];
    const Problem& problem = p_.problem;
    const auto entry_of = [&](int i) {
      return lesser(problem.block_size.quotient(i), problem.top_k - 1);
    };
    if (item_ != blocks_item_ || entry_of(first + C::kTileKeys - 1) >= blocks_begin_ + kLanes) {
      blocks_item_ = item_;
      blocks_begin_ = entry_of(first);
      block_ = selected_blocks(
          p_, item, C::head_of(item))[lesser(blocks_begin_ + lane_id(), problem.top_k - 1)];
    }
    const int block = from_lane(block_, entry_of(index) - blocks_begin_);
    return selected_key(p_, item, item.stored, block, index);
  }

  const RunParams& p_;
  Shared<C>& shared_;
  const Gang<C>& gang_;
  int items_;
  Queued queue_[C::kStages];
  int bad_item_ = INT32_MAX;

  // What is left to look up.
  int item_;
  Range keys_;

  int blocks_item_ = -1;
  int blocks_begin_ = 0;
  int block_ = 0;
};

}  // namespace attn::sm90::decode
