// Lists prefill work, which the kernel's blocks then take in turn.
//
// Requests come longest first and a request's row tiles last first, so that the cheapest work ends
// the run. Keys are split only when whole tiles would leave workers idle.
#pragma once

#include "kernels/schedule/ledger.h"

namespace attn {

class PrefillPartition {
 public:
  ATTN_HD PrefillPartition(const ScheduleParams& p, Entry* ledger, int32_t* order, int32_t entries)
      : p_(p), ledger_(ledger), entries_(entries), order_(order) {}

  // Counts the work, and orders the entries that have some.
  template <class Block>
  ATTN_HD void measure(const Block& block, Tally& tally) {
    const auto [keys, tiles, count] = block.scan(
        entries_,
        [&](int32_t e) {
          Entry& entry = ledger_[e];
          if (!entry.is_prefill) return Sums{};
          entry.tiles = p_.workspace.prefill_cuts.rows.ceiling(entry.whole.row_count);
          const int32_t middle = tile_keys(entry, (entry.tiles - 1) / 2).size();
          entry.longest = greater(middle, greater(tile_keys(entry, 0).size(),
                                                  tile_keys(entry, entry.tiles - 1).size()));
          block.max(&tally.longest_prefill, entry.longest);
          const int32_t mean = middle + kPrefillWorkCharge;
          return Sums{int64_t{entry.tiles} * mean, entry.tiles, 1};
        },
        [&](int32_t e, const Sums& before) {
          if (ledger_[e].is_prefill) order_[before.second] = e;
        });
    count_ = count;
    keys_ = static_cast<float>(keys * p_.problem.kv_heads);
    works_ = static_cast<float>(tiles * p_.problem.kv_heads);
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
      const auto [rows, items, split_works] = block.scan(
          count_, [&](int32_t i) { return split(order_[i], target); },
          [&](int32_t i, const Sums& before) {
            Entry& entry = ledger_[order_[i]];
            entry.partial = ws.prefill_partial_begin + static_cast<int32_t>(before.large);
            entry.first_item = before.first;
          });
      items_ = items;
      has_splits_ = split_works > 0;
      if (rows <= room && split_works <= kPrefillSplitRounds * ws.prefill.workers) return items_;
    }
  }

  // As many KV heads as keep the longest request's K and V in the L2 cache.
  ATTN_HD int32_t section_heads() const {
    const Problem& problem = p_.problem;
    const float head_bytes =
        static_cast<float>(greater(longest_, 1)) *
        static_cast<float>((problem.dim_qk + problem.dim_v) * dtype_bytes(problem.kv_dtype));
    const auto fitting = static_cast<int32_t>(rough_ratio(kSectionBytes, head_bytes));
    if (fitting >= problem.kv_heads) return problem.kv_heads;
    int32_t heads = greater(fitting, 1);
    while (problem.kv_heads % heads != 0) --heads;
    return heads;
  }

  template <class Block>
  ATTN_HD void write_items(const Block& block, Tally& tally) const {
    const Workspace& ws = p_.workspace;
    for (int32_t index = thread_from_middle(block); index < items_; index += block.threads()) {
      const bool may_merge = has_splits_ && block.leads();
      if (!block.stores(index) && !may_merge) continue;
      const int32_t e =
          order_[count_while(count_,
                             [&](int32_t i) { return ledger_[order_[i]].first_item <= index; }) -
                 1];
      const Entry& entry = ledger_[e];
      const int32_t from_last = divided(index - entry.first_item, entry.splits);
      const int32_t tile = entry.tiles - 1 - from_last;
      const int32_t split = index - entry.first_item - from_last * entry.splits;
      const int32_t rows = entry.whole.row_count;
      Item item = entry.whole;
      item.row_begin = tile * ws.prefill.rows;
      item.row_count = lesser(ws.prefill.rows, rows - item.row_begin);
      item.keys = even_split(tile_keys(entry, tile), ws.prefill_cuts.keys, split, entry.splits);
      if (has_partials(e)) {
        item.partial = entry.partial + split * p_.problem.kv_heads * rows + item.row_begin;
        item.partial_head_stride = rows;
      }
      if (block.stores(index)) ws.prefill_items[index] = item;
      if (!may_merge || entry.splits == 1 || split > 0 || e >= p_.num_requests) continue;
      const Splits own{item.partial, entry.splits, p_.problem.kv_heads * rows, 0};
      Merge merge{item.q_begin, item.row_begin, item.row_count, 0, 1, {}, own, {}};
      Merge* merges = add_merges(block, ws, tally, merge, p_.problem.kv_heads);
      for (; merge.head_begin < p_.problem.kv_heads; ++merge.head_begin, merge.own.first += rows) {
        merges[merge.head_begin] = merge;
      }
    }
  }

 private:
  static constexpr int32_t kMaxSorted = 64;  // More requests than this balance out by themselves.
  static constexpr float kSectionBytes = 24 << 20;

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
      ATTN_UNROLL_8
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
    const float long_works = clamped(rough_ratio(keys_, longest), 1.0F, works_);
    const auto most_works = static_cast<float>(kPrefillSplitRounds * p_.workspace.prefill.workers);
    if (2 * long_works > most_works) return best;
    // Splitting must gain a tenth.
    const float whole_rounds = ceilf(rough_ratio(works_ - 0.5F, all));
    float best_time = 0.9F * greater(longest, whole_rounds * rough_ratio(keys_, works_));
    float best_length = longest;
    for (int32_t rounds = 1; rounds <= 2 * kPrefillSplitRounds; ++rounds) {
      const float works = static_cast<float>(rounds) * all;
      const float splits = floorf(rough_ratio(works + 0.5F, long_works));
      const float length = rough_ratio(longest, splits);
      const float time = static_cast<float>(rounds) * (length + kPrefillSplitCharge);
      const bool better = works <= most_works && splits >= 2 && time < best_time;
      best_time = better ? time : best_time;
      best_length = better ? length : best_length;
    }
    return best_length < longest ? static_cast<int32_t>(best_length * 1.001F) + 1 : best;
  }

  // Returns its partial rows, its items, and its works if they are split.
  ATTN_HD Sums split(int32_t e, int32_t target) const {
    Entry& entry = ledger_[e];
    entry.splits = entry.longest <= target ? 1 : divided(entry.longest + target - 1, target);
    const int32_t items = entry.tiles * entry.splits;
    const int64_t rows = int64_t{entry.whole.q_len} * p_.problem.q_heads * entry.splits;
    return {has_partials(e) ? rows : 0, items, entry.splits > 1 ? items * p_.problem.kv_heads : 0};
  }

  const ScheduleParams& p_;
  Entry* ledger_;
  int32_t entries_;
  int32_t* order_;
  int32_t count_ = 0;  // Entries with prefill work.
  int32_t items_ = 0;
  bool has_splits_ = false;
  int32_t longest_ = 0;
  float keys_ = 0;  // Over all works.
  float works_ = 0;
};

}  // namespace attn
