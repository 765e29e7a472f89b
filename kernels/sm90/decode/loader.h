// The loading warp of a stream.
//
// While memory is saturated, any load takes microseconds. So a tile's page table entries are
// fetched a whole lap ahead, together with the tile that uses the same stage before it.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/common/rows.h"
#include "kernels/sm90/decode/config.h"

namespace attn::sm90::decode {

template <class C>
class Loader {
 public:
  ATTN_DEVICE Loader(const RunParams& p, Shared<C>& shared, int stream, int head_in_team)
      : p_(p),
        shared_(shared),
        mine_(shared.streams[stream]),
        stream_(stream),
        head_in_team_(head_in_team) {}

  // Loads the first `count` of shared.items. `allow_next` lets the next kernel start near the end.
  ATTN_DEVICE void run(int count, bool allow_next_at_once, bool allow_next) {
    count_ = count;
    blocks_item_ = -1;
    // Another kernel may still be writing block indices, but not page tables.
    if (p_.problem.sparse()) wait_for_prior_kernel();
    Cursor ahead = first_step();
    Place<C::kStages> place = place_;
#pragma unroll 1
    for (int n = 0; n < C::kStages; ++n, place.advance()) look_up(ahead, place.stage);
    wait_for_copies();
    if (!p_.problem.sparse()) prefetch_first_lap();
    wait_for_prior_kernel();
    if (allow_next_at_once) allow_next_kernel();

    for (Cursor at = first_step(); at.item < count; advance(at)) {
      if (allow_next && ahead.item >= count) allow_next_kernel();
      if (at.index == shared_.items[at.item].keys.begin) load_queries(shared_.items[at.item]);
      mine_.ring.wait_empty(place_);
      load_tile(at.item, place_.stage);
      look_up(ahead, place_.stage);
      mine_.ring.full[place_.stage].arrive_after_copies();
      mine_.ring.publish(place_);  // For `keys`.
    }
  }

 private:
  static constexpr int kRowLanes = lesser(C::kRowBytes / kChunk, 8);
  static constexpr int kPassRows = kLanes / kRowLanes;

  // A step covers kStepKeys of an item from `index` on. Even an item with no keys has one.
  struct Cursor {
    int item;
    int index;
  };

  ATTN_DEVICE Cursor first_step() const { return {0, shared_.items[0].keys.begin}; }

  ATTN_DEVICE void advance(Cursor& at) const {
    at.index += C::kStepKeys;
    if (at.index < shared_.items[at.item].keys.end) return;
    if (++at.item < count_) at.index = shared_.items[at.item].keys.begin;
  }

  ATTN_DEVICE int head_of(const Item& item) const { return item.head_begin + head_in_team_; }

  // The key at `index` of a sparse item. The lanes keep 32 of its block indices.
  ATTN_DEVICE int sparse_key(int item_index, int index) {
    const Item& item = shared_.items[item_index];
    const int entry = lesser(p_.problem.block_size.quotient(index), p_.problem.top_k - 1);
    const int lowest = from_lane(entry, 0);
    if (item_index != blocks_item_ ||
        from_lane(entry, C::kTileKeys - 1) >= blocks_begin_ + kLanes) {
      blocks_item_ = item_index;
      blocks_begin_ = lowest;
      block_ = selected_blocks(p_, item,
                               head_of(item))[lesser(lowest + lane_id(), p_.problem.top_k - 1)];
    }
    const int block = from_lane(block_, entry - blocks_begin_);
    return selected_key(p_, item, item.stored, block, index);
  }

  // Starts to fetch the page table entries of this stream's tile at `at`, and moves `at` on.
  ATTN_DEVICE void look_up(Cursor& at, int stage) {
#pragma unroll
    for (int n = 1; n < C::kStages; ++n) next_keys_[n - 1] = next_keys_[n];
    next_keys_[C::kStages - 1] = -1;
    if (at.item >= count_) return;
    const int row = lane_id() % C::kTileKeys;
    const int index = at.index + stream_ * C::kTileKeys + row;
    const Item& item = shared_.items[at.item];
    int key = p_.problem.sparse() && !item.keys.empty() ? sparse_key(at.item, index) : index;
    if (index >= item.keys.end) key = -1;
    const TableRow table = shared_.table_rows[at.item];
    advance(at);
    if (lane_id() >= C::kTileKeys || key < 0) return;

    next_keys_[C::kStages - 1] = key;
    int64_t* page = &mine_.next_pages[stage][row];
    const int column = p_.problem.page_size.quotient(key);
    if (!p_.problem.paged || column >= table.size) {
      *page = column < table.size ? 0 : -1;
    } else if (p_.table.pages.wide) {
      copy_word<8>(page, static_cast<const int64_t*>(p_.table.pages.data) + table.begin + column);
    } else {
      copy_word<4>(page, static_cast<const int32_t*>(p_.table.pages.data) + table.begin + column);
    }
  }

  // The page that look_up found for this lane's row.
  ATTN_DEVICE int64_t found_page(int stage) const {
    const int64_t page = mine_.next_pages[stage][lane_id()];
    return p_.table.pages.wide ? page : static_cast<int32_t>(page);
  }

  // Memory is idle while the prior kernel ends, so start on the first tiles and queries.
  ATTN_DEVICE void prefetch_first_lap() const {
    const Item& first = shared_.items[0];
    if (stream_ == 0 && lane_id() < first.row_count) {
      const QueryRow query =
          query_row(p_.problem, first.q_begin, head_of(first), first.row_begin + lane_id());
      prefetch_row(p_.q.at(query.token, query.head), p_.q_dim * dtype_bytes(p_.problem.q_dtype));
    }
    if (!p_.problem.paged) return;
    Cursor at = first_step();
    Place<C::kStages> place = place_;
#pragma unroll
    for (int n = 0; n < C::kStages; ++n, place.advance(), advance(at)) {
      if (at.item >= count_) break;
      const int key = next_keys_[n];
      const int64_t page = key < 0 ? -1 : found_page(place.stage);
      if (page < 0 || page >= p_.kv.num_pages) continue;
      const Slot slot{static_cast<int32_t>(page), p_.problem.page_size.remainder(key)};
      const int head = head_of(shared_.items[at.item]);
      prefetch_row(p_.kv.k.at(slot, head), p_.kv.k_dim * C::kValueBytes);
      prefetch_row(p_.kv.v.at(slot, head), p_.problem.dim_v * C::kValueBytes);
    }
  }

  // Each stream copies a quarter of the rows, as they are.
  ATTN_DEVICE void load_queries(const Item& item) {
    shared_.query_ring.wait_empty(query_place_);
    const int bytes = p_.problem.dim_qk * dtype_bytes(p_.problem.q_dtype);
#pragma unroll 1
    for (int row = 4 * stream_ + lane_id() / 8; row < item.row_count; row += kTileRows) {
      const QueryRow query =
          query_row(p_.problem, item.q_begin, head_of(item), item.row_begin + row);
      const uint32_t target = shared_address(shared_.queries[query_place_.stage][row]);
#pragma unroll
      for (int first = 0; first < 2 * C::kDim; first += 8 * kChunk) {
        const int offset = first + lane_id() % 8 * kChunk;
        copy_chunk(target + offset, query_bytes(p_, query, offset < bytes ? offset : 0),
                   offset < bytes);
      }
    }
    shared_.query_ring.full[query_place_.stage].arrive_after_copies();
    query_place_.advance();
  }

  // Copies bytes [begin, end) of each row of a tile, from the address that the row's lane holds.
  // The part that ends the rows also zeroes their padding.
  ATTN_DEVICE void copy_rows(uint32_t tile, const char* source, unsigned real_rows, int begin,
                             int end, bool ends_rows) const {
    const typename C::Spot spot(tile, lane_id() / kRowLanes, lane_id() % kRowLanes);
#pragma unroll
    for (int pass = 0; pass < C::kTileKeys / kPassRows; ++pass) {
      const int row = pass * kPassRows + lane_id() / kRowLanes;
      const auto* from =
          reinterpret_cast<const char*>(from_lane(reinterpret_cast<uint64_t>(source), row));
      from += lane_id() % kRowLanes * kChunk - begin;
#pragma unroll
      for (int first = 0; first < C::kRowBytes; first += kRowLanes * kChunk) {
        if (first < begin || (first >= end && !ends_rows)) continue;
        const int chunk = first / kChunk + lane_id() % kRowLanes;
        const bool real = (real_rows >> row & 1) != 0 && chunk * kChunk < end;
        copy_chunk(spot.plus(pass * kPassRows, first / kChunk), from + first, real, policy_);
      }
    }
  }

  ATTN_DEVICE void load_tile(int item_index, int stage) {
    const Item& item = shared_.items[item_index];
    const int key = next_keys_[0];
    Slot slot;
    if (key >= 0)
      slot = slot_in(p_, item.request, shared_.table_rows[item_index], key, found_page(stage));
    if (lane_id() < C::kTileKeys) mine_.keys[stage][lane_id()] = slot.valid() ? key : -1;
    const unsigned real_rows = __ballot_sync(kAllLanes, slot.valid());
    if (real_rows == 0) return;

    const KvView& kv = p_.kv;
    const int head = head_of(item);
    const uint32_t k = shared_address(shared_.stages[stream_][stage].k);
    const int k_bytes = kv.k_dim * C::kValueBytes;
    copy_rows(k, kv.k.at(slot, head), real_rows, 0, k_bytes, !kv.k_rope);
    if (kv.k_rope) {
      copy_rows(k, kv.k_rope.at(slot, head), real_rows, k_bytes, p_.problem.dim_qk * C::kValueBytes,
                true);
    }
    copy_rows(k + C::kTileBytes, kv.v.at(slot, head), real_rows, 0,
              p_.problem.dim_v * C::kValueBytes, true);
  }

  const RunParams& p_;
  Shared<C>& shared_;
  typename Shared<C>::Stream& mine_;
  int stream_;
  int head_in_team_;
  int count_ = 0;
  uint64_t policy_ = evict_first_policy();
  Place<C::kStages> place_;
  Place<C::kQueryStages> query_place_;
  int next_keys_[C::kStages] = {};  // This lane's key in each of the tiles to come, or -1.

  int blocks_item_ = -1;
  int blocks_begin_ = 0;
  int block_ = 0;
};

}  // namespace attn::sm90::decode
