// The loading warp of a stream.
//
// While memory is saturated, any load takes microseconds. So a tile's page table entries are
// fetched a whole lap ahead, together with the tile that uses the same stage before it.
#pragma once

#include "kernels/common/dependent_launch.h"
#include "kernels/sm90/common/rows.h"
#include "kernels/sm90/decode/config.h"

namespace attn::sm90::decode {

template <class C, bool kSparse>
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
    prefetch_queries();
    if constexpr (kSparse) {
      // Another kernel may still be writing block indices, but not page tables.
      prefetch_selection();
      wait_for_prior_kernel();
    }
    __syncwarp();  // Lets the compiler keep what follows in uniform registers.
    ahead_ = first_step();
    Place<C::kStages> place = place_;
#pragma unroll 1
    for (int n = 0; n < C::kStages; ++n, place.advance()) look_up(place.stage);
    wait_for_copies();
    if constexpr (!kSparse) prefetch_first_tile();
    __syncwarp();
    wait_for_prior_kernel();
    if (allow_next_at_once) allow_next_kernel();

    for (int i = 0; i < count; ++i) {
      const Item& item = shared_.items[i];
      load_queries(item);
      int keys_left = item.keys.size();
      do {
        if (allow_next && ahead_.item == count) allow_next_kernel();
        mine_.ring.wait_empty(place_);
        load_tile(i, place_.stage);
        look_up(place_.stage);
        mine_.ring.full[place_.stage].arrive_after_copies();
        mine_.ring.publish(place_);  // For `keys`.
      } while ((keys_left -= C::kStepKeys) > 0);
    }
  }

 private:
  static constexpr int kRowLanes = lesser(C::kRowBytes / kChunk, 8);
  static constexpr int kPassRows = kLanes / kRowLanes;

  // A step covers the first kStepKeys of `keys`. Even an item with no keys has one.
  struct Cursor {
    int item;
    Range keys;
  };

  ATTN_DEVICE Cursor first_step() const { return {0, shared_.items[0].keys}; }

  // Past the last item it stays at count_, with no keys.
  ATTN_DEVICE void advance(Cursor& at) const {
    at.keys.begin += C::kStepKeys;
    if (!at.keys.empty()) return;
    at.item = lesser(at.item + 1, count_);
    at.keys = at.item < count_ ? shared_.items[at.item].keys : Range{};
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

  // Starts to fetch the page table entries of this stream's tile at ahead_, and moves that on.
  ATTN_DEVICE void look_up(int stage) {
    const int row = lane_id() % C::kTileKeys;
    const int index = ahead_.keys.begin + stream_ * C::kTileKeys + row;
    const TableRow table = shared_.table_rows[lesser(ahead_.item, count_ - 1)];
    int key = kSparse && !ahead_.keys.empty() ? sparse_key(ahead_.item, index) : index;
    if (index >= ahead_.keys.end || lane_id() >= C::kTileKeys) key = -1;
#pragma unroll
    for (int n = 1; n < C::kStages; ++n) next_keys_[n - 1] = next_keys_[n];
    next_keys_[C::kStages - 1] = key;

    int64_t* page = &mine_.next_pages[stage][row];
    const int column = p_.problem.page_size.quotient(key);
    const bool listed = key >= 0 && column < table.size;
    const bool fetched = listed && p_.problem.paged;
    const char* entry = table_entry(table.begin + column);
    if (key >= 0 && !fetched) *page = listed ? 0 : -1;
    copy_word<8>(page, entry, fetched && p_.table.pages.wide);
    copy_word<4>(page, entry, fetched && !p_.table.pages.wide);
    advance(ahead_);
  }

  ATTN_DEVICE const char* table_entry(int64_t index) const {
    return static_cast<const char*>(p_.table.pages.data) + (index << (p_.table.pages.wide ? 3 : 2));
  }

  // The page that look_up found for this lane's row.
  ATTN_DEVICE int64_t found_page(int stage) const {
    const int64_t page = mine_.next_pages[stage][lane_id() % C::kTileKeys];
    return p_.table.pages.wide ? page : static_cast<int32_t>(page);
  }

  // Memory is idle while the prior kernel ends, so start on what the first item will read.
  ATTN_DEVICE void prefetch_queries() const {
    const Item& first = shared_.items[0];
    if (stream_ == C::kStreams - 1 && lane_id() < first.row_count) {
      const QueryRow query =
          query_row(p_.problem, first.q_begin, head_of(first), first.row_begin + lane_id());
      prefetch_row(p_.q.at(query.token, query.head), p_.q_dim * dtype_bytes(p_.problem.q_dtype));
    }
  }

  ATTN_DEVICE void prefetch_selection() const {
    const Item& first = shared_.items[0];
    if (first.keys.empty()) return;
    const int thread = stream_ * kLanes + lane_id();
    if (8 * thread < p_.problem.top_k)
      prefetch_line(selected_blocks(p_, first, head_of(first)) + 8 * thread);
    const TableRow table = shared_.table_rows[0];
    const int columns = lesser(table.size, p_.problem.page_size.quotient(first.stored.end) + 1);
    if (p_.problem.paged && 8 * thread < columns)
      prefetch_line(table_entry(table.begin + 8 * thread));
  }

  ATTN_DEVICE void prefetch_first_tile() const {
    const int key = next_keys_[0];
    const Slot slot = checked_slot(p_, shared_.table_rows[0], key, found_page(place_.stage));
    if (key < 0 || !slot.valid() || !twin_rows_ || !p_.problem.paged) return;
    const char* k = p_.kv.k.at(slot, head_of(shared_.items[0]));
#pragma unroll
    for (int offset = 0; offset < C::kRowBytes; offset += 64) {
      prefetch_line(k + offset);
      prefetch_line(k + offset + (p_.kv.v.data - p_.kv.k.data));
    }
  }

  // Each stream copies four rows at a time, as they are.
  ATTN_DEVICE void load_queries(const Item& item) {
    shared_.query_ring.wait_empty(query_place_);
    const int bytes = p_.problem.dim_qk * dtype_bytes(p_.problem.q_dtype);
#pragma unroll 1
    for (int first_row = 4 * stream_; first_row < item.row_count; first_row += 4 * C::kStreams) {
      const int row = lesser(first_row + lane_id() / 8, item.row_count - 1);
      const QueryRow query =
          query_row(p_.problem, item.q_begin, head_of(item), item.row_begin + row);
      const uint32_t target =
          shared_address(shared_.queries[query_place_.stage][first_row + lane_id() / 8]);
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
      const char* from = from_lane(source, row) + (lane_id() % kRowLanes * kChunk - begin);
#pragma unroll
      for (int first = 0; first < C::kRowBytes; first += kRowLanes * kChunk) {
        if (first < begin || (first >= end && !ends_rows)) continue;
        const int chunk = first / kChunk + lane_id() % kRowLanes;
        const bool real = (real_rows >> row & 1) != 0 && chunk * kChunk < end;
        stream_chunk(spot.plus(pass * kPassRows, first / kChunk), from + first, real);
      }
    }
  }

  // The usual case: a row's V lies a fixed distance from its K, and both fill their tiles.
  ATTN_DEVICE bool has_twin_rows() const {
    const KvView& kv = p_.kv;
    return kv.k_dim == C::kDim && p_.problem.dim_v == C::kDim &&
           kv.k.page_stride == kv.v.page_stride && kv.k.token_stride == kv.v.token_stride &&
           kv.k.head_stride == kv.v.head_stride;
  }

  ATTN_DEVICE void copy_twin_rows(uint32_t tile, const char* k_row, unsigned real_rows) const {
    const typename C::Spot spot(tile, lane_id() / kRowLanes, lane_id() % kRowLanes);
    const int64_t to_v = p_.kv.v.data - p_.kv.k.data;
    real_rows >>= lane_id() / kRowLanes;
#pragma unroll
    for (int row = 0; row < C::kTileKeys; row += kPassRows) {
      const char* k =
          from_lane(k_row, row + lane_id() / kRowLanes) + lane_id() % kRowLanes * kChunk;
      const bool real = (real_rows >> row & 1) != 0;
#pragma unroll
      for (int chunk = 0; chunk < C::kRowBytes / kChunk; chunk += kRowLanes) {
        stream_chunk(spot.plus(row, chunk), k + chunk * kChunk, real);
        stream_chunk(spot.plus(row, chunk) + C::kTileBytes, k + to_v + chunk * kChunk, real);
      }
    }
  }

  ATTN_DEVICE void load_tile(int item_index, int stage) {
    const Item& item = shared_.items[item_index];
    const int key = next_keys_[0];
    const Slot slot =
        checked_slot(p_, shared_.table_rows[item_index], key, key < 0 ? -1 : found_page(stage));
    if (key >= 0 && !slot.valid()) report_bad_slot(p_, item.request);
    if (lane_id() < C::kTileKeys) mine_.keys[stage][lane_id()] = slot.valid() ? key : -1;
    const unsigned real_rows = __ballot_sync(kAllLanes, slot.valid());
    if (real_rows == 0) return;

    const KvView& kv = p_.kv;
    const int head = head_of(item);
    const uint32_t k = shared_address(shared_.stages[stream_][stage].k);
    if (twin_rows_) {
      copy_twin_rows(k, kv.k.at(slot, head), real_rows);
      return;
    }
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
  bool twin_rows_ = has_twin_rows();
  int count_ = 0;
  Cursor ahead_;  // The next step to look up.
  Place<C::kStages> place_;
  Place<C::kQueryStages> query_place_;
  int next_keys_[C::kStages] = {};  // This lane's key in each of the tiles to come, or -1.

  int blocks_item_ = -1;
  int blocks_begin_ = 0;
  int block_ = 0;
};

}  // namespace attn::sm90::decode
