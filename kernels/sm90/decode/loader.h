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
  // Loads its gang's share of the first `count` of shared.items.
  ATTN_DEVICE Loader(const RunParams& p, Shared<C>& shared, int stream, int head_in_team, int count)
      : p_(p),
        shared_(shared),
        mine_(shared.streams[stream]),
        gang_(uniform(shared.gangs), stream),
        stream_(stream),
        head_in_team_(head_in_team),
        count_(count) {}

  ATTN_DEVICE void run() {
    look_up_first_lap(/*guess=*/kSparse);
    prefetch_first_tile();
    bool guessed = kSparse;
    for (int i = gang_.index; i < count_; i += gang_.count) {
      const Item& item = shared_.items[i];
      load_queries(item);
      if (guessed) {
        wait();
        if (!guessed_right()) look_up_first_lap(/*guess=*/false);
        guessed = false;
      }
      int keys_left = item.keys.size();
      do {
        mine_.ring.wait_empty(place_);
        load_tile(item, find_row(i));
        look_up(place_.stage);
        mine_.ring.full[place_.stage].arrive_after_copies();
        mine_.ring.publish(place_);  // For `keys`.
      } while ((keys_left -= gang_.step_keys()) > 0);
    }
  }

 private:
  static constexpr int kRowLanes = lesser(C::kRowBytes / kChunk, 8);
  static constexpr int kPassRows = kLanes / kRowLanes;

  // A step covers the first step_keys() of `keys`. Even an item with no keys has one.
  struct Cursor {
    int item;
    Range keys;
  };

  // Comes as late as it can before each read of the caller's data.
  ATTN_DEVICE void wait() {
    if (!waited_) wait_for_prior_kernel();
    waited_ = true;
  }

  ATTN_DEVICE Cursor first_step() const { return {gang_.index, shared_.items[gang_.index].keys}; }

  // Past the last item it stays at count_, with no keys.
  ATTN_DEVICE void advance(Cursor& at) const {
    at.keys.begin += gang_.step_keys();
    if (!at.keys.empty()) return;
    at.item = lesser(at.item + gang_.count, count_);
    at.keys = at.item < count_ ? shared_.items[at.item].keys : Range{};
  }

  ATTN_DEVICE int head_of(const Item& item) const { return item.head_begin + head_in_team_; }

  // The key at `index` of a sparse item. The lanes keep 32 of its block indices.
  ATTN_DEVICE int sparse_key(int item_index, int index, bool guess) {
    const Item& item = shared_.items[item_index];
    const Problem& problem = p_.problem;
    const auto entry_of = [&](int i) {
      return lesser(problem.block_size.quotient(i), problem.top_k - 1);
    };
    const int first = index - lane_id() % C::kTileKeys;
    if (item_index != blocks_item_ ||
        entry_of(first + C::kTileKeys - 1) >= blocks_begin_ + kLanes) {
      blocks_item_ = item_index;
      blocks_begin_ = entry_of(first);
      // Past L1, which would keep what a guess has read.
      block_address_ = selected_blocks(p_, item, head_of(item)) +
                       lesser(blocks_begin_ + lane_id(), problem.top_k - 1);
      block_ = __ldcg(block_address_);
      ++block_loads_;
      if (guess) block_ = greater(block_, -1);  // A guess reports no fault.
    }
    const int block = from_lane(block_, entry_of(index) - blocks_begin_);
    return selected_key(p_, item, item.stored, block, index);
  }

  // This lane's key in this stream's tile at ahead_, or -1.
  ATTN_DEVICE int key_ahead(bool guess) {
    const int first = ahead_.keys.begin + gang_.rank * C::kTileKeys;
    const int index = first + lane_id() % C::kTileKeys;
    const int key =
        kSparse && first < ahead_.keys.end ? sparse_key(ahead_.item, index, guess) : index;
    return index < ahead_.keys.end && lane_id() < C::kTileKeys ? key : -1;
  }

  // Starts to fetch the page table entry of a key at ahead_, and moves on.
  ATTN_DEVICE void look_up(int stage, bool guess = false) {
    const int key = ahead_.item < count_ ? key_ahead(guess) : -1;
    queue_key(key);
    if (ahead_.item == count_) return;
    const TableRow table = shared_.table_rows[ahead_.item];
    int64_t* page = &mine_.next_pages[stage][lane_id() % C::kTileKeys];
    const int column = p_.problem.page_size.quotient(key);
    const bool wanted = key >= 0;
    const bool fetched = wanted && column < table.size && p_.problem.paged;
    const char* entry = table_entry(table.begin + column);
    if (wanted && !fetched) *page = column < table.size ? 0 : -1;
    copy_word<8>(page, entry, fetched && p_.table.pages.wide);
    copy_word<4>(page, entry, fetched && !p_.table.pages.wide);
    advance(ahead_);
  }

  // The prior kernel writes no page tables, but may still be writing block indices. What they hold
  // until then is only a guess at what to prefetch.
  ATTN_DEVICE void look_up_first_lap(bool guess) {
    __syncwarp();  // Lets the compiler keep what follows in uniform registers.
    blocks_item_ = -1;
    ahead_ = first_step();
#pragma unroll 1
    for (int stage = 0; stage < C::kStages; ++stage) look_up(stage, guess);
    wait_for_copies();
  }

  ATTN_DEVICE bool guessed_right() const {
    if (block_loads_ != 1) return block_loads_ == 0;
    return __all_sync(kAllLanes, __ldcg(block_address_) == block_);
  }

  ATTN_DEVICE void queue_key(int key) {
#pragma unroll
    for (int n = 1; n < C::kStages; ++n) next_keys_[n - 1] = next_keys_[n];
    next_keys_[C::kStages - 1] = key;
  }

  ATTN_DEVICE const char* table_entry(int64_t index) const {
    return static_cast<const char*>(p_.table.pages.data) + (index << (p_.table.pages.wide ? 3 : 2));
  }

  // The page that look_up found for this lane's row.
  ATTN_DEVICE int64_t found_page(int stage) const {
    const int64_t page = mine_.next_pages[stage][lane_id() % C::kTileKeys];
    return p_.table.pages.wide ? page : static_cast<int32_t>(page);
  }

  // This lane's row of the next tile.
  struct Row {
    Slot slot;
    const char* k;
  };

  ATTN_DEVICE Row find_row(int item) const {
    const int key = next_keys_[0];
    const Slot slot =
        checked_slot(p_, shared_.table_rows[item], key, key < 0 ? -1 : found_page(place_.stage));
    return {slot, p_.kv.k.at(slot, head_of(shared_.items[item]))};
  }

  // Memory is idle while the prior kernel ends.
  ATTN_DEVICE void prefetch_first_tile() const {
    if (gang_.index >= count_ || !twin_rows_) return;
    const Row row = find_row(gang_.index);
#pragma unroll
    for (int offset = 0; offset < C::kRowBytes; offset += 128) {
      prefetch_line(row.k + offset, row.slot.valid());
      prefetch_line(row.k + offset + (p_.kv.v.data - p_.kv.k.data), row.slot.valid());
    }
  }

  // Each stream copies four rows at a time, as they are. The last streams start, as they have the
  // fewest keys.
  ATTN_DEVICE void load_queries(const Item& item) {
    queries_.wait_empty();
    const int bytes = p_.problem.dim_qk * dtype_bytes(p_.problem.q_dtype);
#pragma unroll 1
    for (int first_row = 4 * (gang_.size - 1 - gang_.rank); first_row < item.row_count;
         first_row += 4 * gang_.size) {
      const int row = lesser(first_row + lane_id() / 8, item.row_count - 1);
      const QueryBytes query(
          p_, query_row(p_.problem, item.q_begin, head_of(item), item.row_begin + row));
      const uint32_t target =
          shared_address(shared_.queries[queries_.first_row() + first_row + lane_id() / 8]);
      constexpr int kPasses = 2 * C::kDim / (8 * kChunk);
      const auto offset = [](int pass) { return (8 * pass + lane_id() % 8) * kChunk; };
      const char* sources[kPasses];
#pragma unroll
      for (int i = 0; i < kPasses; ++i) settle(sources[i] = query.at(offset(i)));
      wait();
#pragma unroll
      for (int i = 0; i < kPasses; ++i)
        copy_chunk(target + offset(i), sources[i], offset(i) < bytes);
    }
    queries_.publish_after_copies();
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

  ATTN_DEVICE void copy_twin_rows(uint32_t tile, const char* k_row, unsigned real_rows) {
    const typename C::Spot spot(tile, lane_id() / kRowLanes, lane_id() % kRowLanes);
    const int64_t to_v = p_.kv.v.data - p_.kv.k.data;
    real_rows >>= lane_id() / kRowLanes;
    constexpr int kPasses = C::kTileKeys / kPassRows;
    // These addresses are found before the wait. FP8 has no registers for more.
    constexpr int kAhead = lesser(kPasses, C::kFp8 ? 1 : 4);
    const auto source = [&](int pass) {
      return from_lane(k_row, pass * kPassRows + lane_id() / kRowLanes) +
             lane_id() % kRowLanes * kChunk;
    };
    const char* ahead[kAhead];
#pragma unroll
    for (int pass = 0; pass < kAhead; ++pass) settle(ahead[pass] = source(pass));
    wait();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kPassRows;
      const char* k = pass < kAhead ? ahead[pass] : source(pass);
      const bool real = (real_rows >> row & 1) != 0;
#pragma unroll
      for (int chunk = 0; chunk < C::kRowBytes / kChunk; chunk += kRowLanes) {
        stream_chunk(spot.plus(row, chunk), k + chunk * kChunk, real);
        stream_chunk(spot.plus(row, chunk) + C::kTileBytes, k + to_v + chunk * kChunk, real);
      }
    }
  }

  ATTN_DEVICE void load_tile(const Item& item, const Row& row) {
    const int stage = place_.stage;
    const int key = next_keys_[0];
    const Slot slot = row.slot;
    if (key >= 0 && !slot.valid()) {
      wait();
      report_bad_slot(p_, item.request);
    }
    if (lane_id() < C::kTileKeys) mine_.keys[stage][lane_id()] = slot.valid() ? key : -1;
    const unsigned real_rows = __ballot_sync(kAllLanes, slot.valid());
    if (real_rows == 0) return;

    const KvView& kv = p_.kv;
    const int head = head_of(item);
    const uint32_t k = shared_address(shared_.stages[stream_][stage].k);
    if (twin_rows_) {
      copy_twin_rows(k, row.k, real_rows);
      return;
    }
    wait();
    const int k_bytes = kv.k_dim * C::kValueBytes;
    copy_rows(k, row.k, real_rows, 0, k_bytes, !kv.k_rope);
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
  Gang<C> gang_;
  int stream_;
  int head_in_team_;
  int count_;
  bool twin_rows_ = has_twin_rows();
  bool waited_ = false;
  Cursor ahead_;  // The next step to look up.
  Place<C::kStages> place_;
  QueryRing<C> queries_{shared_, gang_};
  int next_keys_[C::kStages] = {};  // This lane's key in each of the tiles to come, or -1.

  int blocks_item_ = -1;
  int blocks_begin_ = 0;
  int block_ = 0;
  const int32_t* block_address_ = nullptr;
  int block_loads_ = 0;
};

}  // namespace attn::sm90::decode
