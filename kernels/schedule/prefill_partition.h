// Lists prefill work, which the kernel's blocks then take in turn.
//
// Requests come longest first and a request's row tiles last first, so that the cheapest work ends
// the run. Keys are split only when whole tiles would leave workers idle. Where workers gain from
// pairing up, tiles are twice as tall.
#pragma once

#include "kernels/schedule/ledger.h"

namespace attn {

class PrefillPartition {
 public:
  // No entry outside `entries` has prefill work.
  ATTN_HD PrefillPartition(const ScheduleParams& p, const Ledger& ledger, Range entries)
      : p_(p),
        ledger_(ledger),
        entries_(entries),
        order_(ledger.first_list()),
        first_items_(ledger.second_list()) {}

  // Counts the work, and orders the entries that have some.
  template <class Block>
  ATTN_HD void measure(const Block& block, Tally& tally) {
    if (entries_.empty()) return;
    const auto [keys, tiles, count] = block.scan(
        entries_,
        [&](int32_t e) {
          if (!ledger_.is_prefill(e)) return Sums{};
          const Item whole = ledger_.whole(e);
          const int32_t own_tiles = tiles_of(e);
          const int32_t middle = tile_keys(whole, (own_tiles - 1) / 2).size();
          const int32_t longest = greater(
              middle, greater(tile_keys(whole, 0).size(), tile_keys(whole, own_tiles - 1).size()));
          ledger_[e].cost = longest;
          block.max(&tally.longest_prefill, longest);
          if (own_tiles % 2 != 0) block.add(&tally.odd_prefills, 1);
          const int32_t mean = middle + p_.workspace.prefill.prefill_work_cost;
          return Sums{int64_t{own_tiles} * mean, own_tiles, 1};
        },
        [&](int32_t e, Sums& next) {
          if (ledger_.is_prefill(e)) order_[next.second++] = e;
        });
    count_ = count;
    keys_ = static_cast<float>(keys * p_.problem.kv_heads);
    works_ = static_cast<float>(tiles * p_.problem.kv_heads);
    longest_ = tally.longest_prefill;
    const auto odd_works = static_cast<float>(tally.odd_prefills * p_.problem.kv_heads);
    if (pairs_gain(odd_works)) {
      crew_ = 2;
      keys_ /= 2;
      works_ = (works_ + odd_works) / 2;
    }
    if (count_ > 1 && count_ <= kMaxSorted) sort(block);
  }

  ATTN_HD bool empty() const { return count_ == 0; }

  ATTN_HD bool has_pairs() const { return crew_ == 2; }

  // The time that one worker would need for all of it.
  ATTN_HD float nanoseconds() const {
    return keys_ * static_cast<float>(crew_) * p_.workspace.prefill.key_nanoseconds;
  }

  // Splits keys to suit `workers`, and numbers the items and partial rows. Returns the item count.
  template <class Block>
  ATTN_HD int32_t place(const Block& block, int32_t workers) {
    const Workspace& ws = p_.workspace;
    const int32_t room = ws.partial_rows - ws.prefill_partial_begin;
    for (int32_t target = split_length(greater(crews_of(workers), 1));; target *= 2) {
      const auto [rows, items, split_works] = block.scan(
          {0, count_},
          [&](int32_t i) {
            Entry& entry = ledger_[order_[i]];
            entry.splits = entry.cost <= target ? 1 : divided(entry.cost + target - 1, target);
            return needs(order_[i]);
          },
          [&](int32_t i, Sums& next) {
            const int32_t e = order_[i];
            const Sums own = needs(e);
            ledger_[e].partial = ws.prefill_partial_begin + static_cast<int32_t>(next.large);
            first_items_[i] = next.first;
            next += own;
          });
      items_ = items;
      has_splits_ = split_works > 0;
      if (rows <= room && split_works <= most_split_works()) return items_;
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
    const bool writes_merges = has_splits_ && block.leads();
    if (!block.stores_items() && !writes_merges) return;
    const Stride stride = block.stride(thread_from_middle(block));
    for (int32_t index = stride.first; index < items_; index += stride.step) {
      const int32_t place =
          last_where({0, count_}, [&](int32_t i) { return first_items_[i] <= index; });
      const int32_t e = order_[place];
      const Entry& entry = ledger_[e];
      const int32_t local = index - first_items_[place];
      const int32_t from_last = divided(local, entry.splits);
      const int32_t tile = tiles_of(e) - 1 - from_last;
      const int32_t split = local - from_last * entry.splits;
      Item item = ledger_.whole(e);
      const int32_t rows = item.row_count;
      item.keys = even_split(tile_keys(item, tile), ws.prefill_cuts.keys, split, entry.splits);
      item.row_begin = tile * tile_rows();
      item.row_count = lesser(tile_rows(), rows - item.row_begin);
      if (has_partials(e)) {
        item.partial = entry.partial + split * p_.problem.kv_heads * rows + item.row_begin;
        item.partial_head_stride = rows;
      }
      if (block.stores_items()) ws.prefill_items[index] = item;
      // A prefix is merged with each of its members, by decode.
      if (!writes_merges || entry.splits == 1 || split > 0 || ledger_.is_prefix(e)) continue;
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
  static constexpr float kSectionBytes = 24 << 20;  // About half of Hopper's L2 cache.
  static constexpr float kMinSplitGain = 0.1F;      // Of the time without splits.
  static constexpr float kRoundUp = 1.001F;  // Keeps a rough quotient from causing one more split.

  ATTN_HD int32_t crews_of(int32_t workers) const { return workers >> (crew_ - 1); }
  ATTN_HD int32_t tile_rows() const { return crew_ * p_.workspace.prefill.rows; }

  ATTN_HD int32_t most_split_works() const {
    return kPrefillSplitRounds * crews_of(p_.workspace.prefill.workers);
  }

  ATTN_HD int32_t tiles_of(int32_t e) const {
    const int32_t rows = ledger_[e].q_len * p_.problem.group.value;
    return crews_of(p_.workspace.prefill_cuts.rows.ceiling(rows) + crew_ - 1);
  }

  // Each half of a pair also reads the keys that only the other sees: on average half a tile's
  // tokens at each edge of the mask. And an odd tile leaves one half with nothing to do.
  ATTN_HD bool pairs_gain(float odd_works) const {
    const Problem& problem = p_.problem;
    const Tiling& tiling = p_.workspace.prefill;
    const int32_t edges = problem.window > 0 ? 2 : problem.causal ? 1 : 0;
    const auto extra_keys = static_cast<float>(problem.group.quotient(tiling.rows / 2) * edges);
    const float loss = works_ * extra_keys + odd_works * static_cast<float>(longest_);
    return 100 * loss < keys_ * static_cast<float>(tiling.pair_percent);
  }

  ATTN_HD bool has_partials(int32_t e) const {
    return ledger_[e].splits > 1 || ledger_.is_prefix(e);
  }

  ATTN_HD Range tile_keys(const Item& whole, int32_t tile) const {
    if (whole.keys.empty()) return {};
    if (p_.problem.sparse()) return whole.keys;
    const int32_t height = tile_rows();
    const int32_t last_row = lesser(whole.row_count, (tile + 1) * height) - 1;
    const Range tokens{p_.problem.group.quotient(tile * height),
                       p_.problem.group.quotient(last_row) + 1};
    return intersection(whole.keys, keys_for(p_.problem, p_.masks, whole, tokens));
  }

  // Longest first. first_items_ is not in use yet, so it takes the result, and the lists swap.
  template <class Block>
  ATTN_HD void sort(const Block& block) {
    int32_t* const sorted = first_items_;
    for (int32_t i = block.thread(); i < count_; i += block.threads()) {
      const int32_t own = ledger_[order_[i]].cost;
      int32_t rank = 0;
      ATTN_UNROLL_8
      for (int32_t j = 0; j < count_; ++j) {
        const int32_t other = ledger_[order_[j]].cost;
        rank += other > own || (other == own && j < i) ? 1 : 0;
      }
      sorted[rank] = order_[i];
    }
    block.sync();
    first_items_ = order_;
    order_ = sorted;
  }

  // The most keys that a work should have, by a model of the time until the last worker is done.
  // The halves keep rough quotients of whole numbers on the right side of ceilf and floorf.
  ATTN_HD int32_t split_length(int32_t workers) const {
    int32_t best = greater(longest_, 1);
    if (!may_split_prefill(p_.problem)) return best;
    const auto all = static_cast<float>(workers);
    const auto longest = static_cast<float>(best);
    // As many works of the longest kind as would hold all keys.
    const float long_works = clamped(rough_ratio(keys_, longest), 1.0F, works_);
    const auto most_works = static_cast<float>(most_split_works());
    if (2 * long_works > most_works) return best;
    const auto split_cost = static_cast<float>(p_.workspace.prefill.prefill_split_cost);
    const float whole_rounds = ceilf(rough_ratio(works_ - 0.5F, all));
    float best_time =
        (1 - kMinSplitGain) * greater(longest, whole_rounds * rough_ratio(keys_, works_));
    float best_length = longest;
    for (int32_t rounds = 1; rounds <= 2 * kPrefillSplitRounds; ++rounds) {
      const float works = static_cast<float>(rounds) * all;
      const float splits = floorf(rough_ratio(works + 0.5F, long_works));
      const float length = rough_ratio(longest, splits);
      const float time = static_cast<float>(rounds) * (length + split_cost);
      const bool better = works <= most_works && splits >= 2 && time < best_time;
      best_time = better ? time : best_time;
      best_length = better ? length : best_length;
    }
    return best_length < longest ? static_cast<int32_t>(best_length * kRoundUp) + 1 : best;
  }

  // Its partial rows, its items, and its works if they are split.
  ATTN_HD Sums needs(int32_t e) const {
    const Entry& entry = ledger_[e];
    const int32_t items = tiles_of(e) * entry.splits;
    const int64_t rows = int64_t{entry.q_len} * p_.problem.q_heads * entry.splits;
    return {has_partials(e) ? rows : 0, items, entry.splits > 1 ? items * p_.problem.kv_heads : 0};
  }

  const ScheduleParams& p_;
  const Ledger& ledger_;
  Range entries_;
  int32_t* order_;        // The entries with prefill work,
  int32_t* first_items_;  // the first item of each,
  int32_t count_ = 0;     // and their number.
  int32_t crew_ = 1;      // The workers that take an item together: one, or a pair.
  int32_t items_ = 0;
  bool has_splits_ = false;
  int32_t longest_ = 0;
  float keys_ = 0;  // Over all works, each of which is for one crew.
  float works_ = 0;
};

}  // namespace attn
