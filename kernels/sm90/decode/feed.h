// Feeds a warp its tiles of K and V through a ring of stages, by cp.async, which serves any page
// size and writes zeros for absent keys. It runs ahead across the ends of items.
//
// An SM's loads return in order, so while memory is saturated any one takes microseconds. A tile's
// page table entries are therefore fetched with the tile that uses the same stage before it.
#pragma once

#include "kernels/sm90/decode/gang.h"

namespace attn::sm90::decode {

template <class C>
class Feed {
 public:
  // For the gang's share of the first `items` of shared.items.
  ATTN_DEVICE Feed(const RunParams& p, Shared<C>& shared, const Gang<C>& gang, int items)
      : p_(p),
        shared_(shared),
        gang_(gang),
        items_(items),
        item_(gang.index),
        keys_(shared.items[gang.index].keys) {
#pragma unroll 1
    for (int stage = 0; stage < C::kStages; ++stage) {
      look_up(stage);
      commit_copies();
    }
  }

  // Starts to fill the present stage again, and moves to the next.
  ATTN_DEVICE void advance() {
    __syncwarp();                        // All lanes are done with the stage.
    wait_for_commits<C::kStages - 1>();  // For its pages.
    copy_tile();
    look_up(stage_);
    commit_copies();
    stage_ = stage_ == C::kStages - 1 ? 0 : stage_ + 1;
  }

  // The same, but the first call fills all stages.
  ATTN_DEVICE void refill() {
#pragma unroll 1
    for (; empty_stages_ > 0; --empty_stages_) advance();
    empty_stages_ = 1;
  }

  // Returns when the present stage is full.
  ATTN_DEVICE void wait() const {
    wait_for_commits<C::kStages - 1>();
    __syncwarp();  // For the other lanes' copies.
  }

  ATTN_DEVICE int stage() const { return stage_; }
  ATTN_DEVICE uint32_t k_tile() const { return shared_address(&shared_.stages[warp()][stage_]); }
  ATTN_DEVICE uint32_t v_tile() const { return k_tile() + C::kTileKeys * C::kKBytes; }
  ATTN_DEVICE const int32_t* keys() const { return shared_.keys[warp()][stage_]; }

  ATTN_DEVICE void report_faults() const {
    if (bad_item_ < items_) report_bad_slot(p_, shared_.items[bad_item_].request);
  }

 private:
  // This lane's row of a tile that has been looked up.
  struct Row {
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

  ATTN_DEVICE void copy_tile() {
    const auto [item, key] = queue_[0];
    const int64_t page = shared_.pages[warp()][stage_][lane_id()];
    const Slot slot = checked_slot(p_, shared_.table_rows[item], key,
                                   p_.table.pages.wide ? page : static_cast<int32_t>(page));
    if (key >= 0 && !slot.valid()) bad_item_ = lesser(bad_item_, item);
    shared_.keys[warp()][stage_][lane_id()] = slot.valid() ? key : -1;
    const unsigned real_rows = __ballot_sync(kAllLanes, slot.valid());
    if (real_rows == 0) return;

    const KvView& kv = p_.kv;
    const int head = C::head_of(shared_.items[item]);
    const int skipped = C::Worker::first_column() * C::kValueBytes;
    const int k_bytes = p_.problem.dim_qk * C::kValueBytes - skipped;
    const int split = C::kGeneral && kv.k_rope ? kv.k_dim * C::kValueBytes - skipped : C::kKBytes;
    copy_rows<C::kKBytes>(k_tile(), kv.k.at(slot, head) + skipped, real_rows, {0, split}, k_bytes);
    if (split < C::kKBytes) {
      copy_rows<C::kKBytes>(k_tile(), kv.k_rope.at(slot, head) - split, real_rows,
                            {split, C::kKBytes}, k_bytes);
    }
    copy_rows<C::kVBytes>(v_tile(), kv.v.at(slot, head) + skipped, real_rows, {0, C::kVBytes},
                          p_.problem.dim_v * C::kValueBytes - skipped);
  }

  // Fills bytes `span` of each row from the address that the row's lane holds, and from `end` on
  // with zeros. Up to eight lanes share a row.
  template <int kBytes>
  ATTN_DEVICE static void copy_rows(uint32_t tile, const char* source, unsigned real_rows,
                                    Range span, int end) {
    constexpr int kRowLanes = lesser(kBytes / kChunk, 8);
    const int own_row = lane_id() / kRowLanes;
    const int own_byte = lane_id() % kRowLanes * kChunk;
    const Spot<kBytes> target(tile, own_row, lane_id() % kRowLanes);
    real_rows >>= own_row;
#pragma unroll
    for (int row = 0; row < C::kTileKeys; row += kLanes / kRowLanes) {
      const char* from = from_lane(source, row + own_row) + own_byte;
#pragma unroll
      for (int byte = 0; byte < kBytes; byte += kRowLanes * kChunk) {
        if (!span.contains(byte)) continue;
        stream_chunk(target.plus(row, byte / kChunk), from + byte,
                     (real_rows >> row & 1) != 0 && own_byte < end - byte);
      }
    }
  }

  const RunParams& p_;
  Shared<C>& shared_;
  const Gang<C>& gang_;
  int items_;
  int stage_ = 0;
  int empty_stages_ = C::kStages;
  Row queue_[C::kStages];
  int bad_item_ = INT32_MAX;

  // What is left to look up.
  int item_;
  Range keys_;

  int blocks_item_ = -1;
  int blocks_begin_ = 0;
  int block_ = 0;
};

}  // namespace attn::sm90::decode
