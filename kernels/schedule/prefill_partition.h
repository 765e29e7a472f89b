// Lists prefill work, which the kernel's blocks then take in turn.
//
// Requests come longest first and a request's row tiles last first, so that the cheapest work ends
// the run. Keys are split only when whole tiles would leave workers idle.
#pragma once

#include "kernels/schedule/ledger.h"

namespace attn {

class PrefillPartition {
 public:
  ATTN_HD PrefillPartition(const ScheduleParams& p, Entry* ledger, int32_t entries)
      : p_(p), ledger_(ledger), entries_(entries), order_(p.workspace.prefill_order) {}

  // Counts the work, and orders the entries that have some.
  template <class Block>
  ATTN_HD void measure(const Block& block, Tally& tally) {
    enum { kKeys, kTiles, kEntries };
    Sums<3> total;
    for (int32_t base = 0; base < entries_; base += block.threads()) {
      const int32_t e = base + block.thread();
      const bool mine = e < entries_ && ledger_[e].is_prefill;
      Sums<3> sums;
      if (mine) {
        Entry& entry = ledger_[e];
        entry.tiles = ceil_div(entry.whole.row_count, p_.workspace.prefill.rows);
        const int32_t first = tile_keys(entry, 0).size();
        entry.longest = greater(first, tile_keys(entry, entry.tiles - 1).size());
        block.max(&tally.longest_prefill, entry.longest);
        const int32_t mean = (first + entry.longest) / 2 + p_.workspace.prefill.keys;
        sums = {{int64_t{entry.tiles} * mean, entry.tiles, 1}};
      }
      const Sums<3> before = block.scan(sums, total);
      if (mine) order_[before.of[kEntries]] = e;
    }
    block.sync();
    count_ = static_cast<int32_t>(total.of[kEntries]);
    keys_ = static_cast<float>(total.of[kKeys] * p_.problem.kv_heads);
    works_ = static_cast<float>(total.of[kTiles] * p_.problem.kv_heads);
    longest_ = tally.longest_prefill;
    if (count_ > 1 && count_ <= kMaxSorted) sort(block);
  }

  ATTN_HD bool empty() const { return count_ == 0; }

  // The time that one worker would need for all of it.
  ATTN_HD float nanoseconds() const { return keys_ * p_.workspace.prefill.key_nanoseconds; }

  // Splits keys to suit `workers`, and numbers the items and partial rows. Returns the item count.
  template <class Block>
  ATTN_HD int32_t place(const Block& block, int32_t workers) {
    const Workspace& ws = p_.workspace;
    const int32_t room = ws.partial_rows - ws.prefill_partial_begin;
    for (int32_t target = split_length(workers);; target *= 2) {
      Needs total;
      for (int32_t base = 0; base < count_; base += block.threads()) {
        const int32_t i = base + block.thread();
        const Needs before = block.scan(i < count_ ? split(order_[i], target) : Needs{}, total);
        if (i >= count_) continue;
        Entry& entry = ledger_[order_[i]];
        entry.first_item = static_cast<int32_t>(before.of[kItems]);
        entry.partial = ws.prefill_partial_begin + static_cast<int32_t>(before.of[kPartialRows]);
      }
      items_ = static_cast<int32_t>(total.of[kItems]);
      if (total.of[kPartialRows] <= room &&
          total.of[kSplitWorks] <= kPrefillSplitRounds * ws.prefill.workers)
        break;
    }
    block.sync();
    return items_;
  }

  // As many KV heads as keep the longest request's K and V in the L2 cache.
  ATTN_HD int32_t section_heads() const {
    const Problem& problem = p_.problem;
    const int64_t head_bytes =
        int64_t{longest_} * (problem.dim_qk + problem.dim_v) * dtype_bytes(problem.kv_dtype);
    auto heads = static_cast<int32_t>(
        clamped<int64_t>(kSectionBytes / greater<int64_t>(head_bytes, 1), 1, problem.kv_heads));
    while (problem.kv_heads % heads != 0) --heads;
    return heads;
  }

  template <class Block>
  ATTN_HD void write_items(const Block& block, Tally& tally) const {
    const Workspace& ws = p_.workspace;
    for (int32_t index = block.thread(); index < items_; index += block.threads()) {
      const int32_t e =
          order_[count_while(count_,
                             [&](int32_t i) { return ledger_[order_[i]].first_item <= index; }) -
                 1];
      const Entry& entry = ledger_[e];
      const int32_t tile = entry.tiles - 1 - (index - entry.first_item) / entry.splits;
      const int32_t split = (index - entry.first_item) % entry.splits;
      const int32_t rows = entry.whole.row_count;
      Item item = entry.whole;
      item.row_begin = tile * ws.prefill.rows;
      item.row_count = lesser(ws.prefill.rows, rows - item.row_begin);
      item.keys = even_split(tile_keys(entry, tile), ws.prefill.keys, split, entry.splits);
      if (has_partials(e)) {
        item.partial = entry.partial + split * p_.problem.kv_heads * rows + item.row_begin;
        item.partial_head_stride = rows;
      }
      ws.prefill_items[index] = item;
      if (entry.splits == 1 || split > 0 || e >= p_.num_requests) continue;
      for (int32_t head = 0; head < p_.problem.kv_heads; ++head) {
        const Splits own{item.partial + head * rows, entry.splits, p_.problem.kv_heads * rows, 0};
        add_merge(block, ws, tally,
                  {item.q_begin, item.row_begin, item.row_count, head, 1, {}, own, {}});
      }
    }
  }

 private:
  enum { kItems, kPartialRows, kSplitWorks };
  using Needs = Sums<3>;

  static constexpr int32_t kMaxSorted = 64;  // More requests than this balance out by themselves.
  static constexpr int64_t kSectionBytes = 24 << 20;

  ATTN_HD bool has_partials(int32_t e) const {
    return ledger_[e].splits > 1 || e >= p_.num_requests;
  }

  ATTN_HD Range tile_keys(const Entry& entry, int32_t tile) const {
    const Item& whole = entry.whole;
    if (whole.keys.empty()) return {};
    const int32_t height = p_.workspace.prefill.rows;
    const int32_t last_row = lesser(whole.row_count, (tile + 1) * height) - 1;
    const Range tokens{p_.problem.group.quotient(tile * height),
                       p_.problem.group.quotient(last_row) + 1};
    return intersection(whole.keys, keys_for(p_.problem, p_.masks, whole, tokens));
  }

  template <class Block>
  ATTN_HD void sort(const Block& block) const {
    for (int32_t i = block.thread(); i < count_; i += block.threads()) {
      Entry& entry = ledger_[order_[i]];
      int32_t rank = 0;
      for (int32_t j = 0; j < count_; ++j) {
        const int32_t other = ledger_[order_[j]].longest;
        rank += other > entry.longest || (other == entry.longest && j < i) ? 1 : 0;
      }
      entry.first_item = rank;
    }
    block.sync();
    for (int32_t e = block.thread(); e < entries_; e += block.threads()) {
      if (ledger_[e].is_prefill) order_[ledger_[e].first_item] = e;
    }
    block.sync();
  }

  // The most keys that a work should have, by a model of the time until the last worker is done.
  ATTN_HD int32_t split_length(int32_t workers) const {
    int32_t best = greater(longest_, 1);
    if (p_.problem.batch_invariant) return best;
    const auto all = static_cast<float>(workers);
    const auto longest = static_cast<float>(best);
    const float long_works = clamped(keys_ / longest, 1.0F, works_);
    // Splitting must gain a tenth.
    float best_time = 0.9F * greater(longest, ceilf(works_ / all) * keys_ / works_);
    for (int32_t rounds = 1; rounds <= 2 * kPrefillSplitRounds; ++rounds) {
      if (rounds * workers > kPrefillSplitRounds * p_.workspace.prefill.workers) break;
      const float splits = floorf(static_cast<float>(rounds) * all / long_works);
      if (splits < 2) continue;
      const float time = static_cast<float>(rounds) * (longest / splits + kPrefillSplitCharge);
      if (time >= best_time) continue;
      best_time = time;
      best = static_cast<int32_t>(ceilf(longest / splits));
    }
    return best;
  }

  ATTN_HD Needs split(int32_t e, int32_t target) const {
    Entry& entry = ledger_[e];
    entry.splits = greater(ceil_div(entry.longest, target), 1);
    const int64_t items = int64_t{entry.tiles} * entry.splits;
    const int64_t rows = int64_t{entry.whole.q_len} * p_.problem.q_heads * entry.splits;
    const int64_t works = entry.splits > 1 ? items * p_.problem.kv_heads : 0;
    return {{items, has_partials(e) ? rows : 0, works}};
  }

  const ScheduleParams& p_;
  Entry* ledger_;
  int32_t entries_;
  int32_t* order_;
  int32_t count_ = 0;  // Entries with prefill work.
  int32_t items_ = 0;
  int32_t longest_ = 0;
  float keys_ = 0;  // Over all works.
  float works_ = 0;
};

}  // namespace attn
