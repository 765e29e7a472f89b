// Deals decode work to teams.
//
// Units lie end to end on a line that measures cost in granules. Each takes a fixed charge for
// starting an item, and then its keys. Team t gets the stretch [t * share, (t + 1) * share). A unit
// that crosses into the next stretch is split there, so T teams leave at most 2(T - 1) partial
// results. The piece of unit u in team t is item u + t + 1.
//
// Where there are fewer units than teams, each is instead cut into even parts with a team each, if
// that is about as fast. Every part then counts as a unit of cost 1, so team t has item 2t + 1.
#pragma once

#include "kernels/schedule/ledger.h"

namespace attn {

class DecodePartition {
 public:
  // No request outside `requests` has decode work.
  ATTN_HD DecodePartition(const ScheduleParams& p, const Ledger& ledger, Range requests)
      : p_(p),
        ledger_(ledger),
        requests_(requests),
        granule_(p.workspace.decode_cuts.keys),
        charge_(granule_.ceiling(p.workspace.decode.decode_item_cost)) {}

  // Places the requests on the line.
  template <class Block>
  ATTN_HD void measure(const Block& block, Tally& tally) {
    if (requests_.empty()) return;
    place(block, [&](int32_t r, Entry& entry) {
      const Problem& problem = p_.problem;
      const Range keys = ledger_.keys(r);
      const int32_t granules = granules_of(keys, granule_).size();
      entry.splits =
          problem.batch_invariant ? invariant_splits(problem, entry.q_len, keys.size()) : 1;
      entry.cost =
          charge_ + (problem.batch_invariant ? ceil_div(granules, entry.splits) : granules);
      block.max(&tally.longest_decode, entry.cost);
    });
    longest_ = tally.longest_decode;
  }

  // The time that one worker would need for all of it. Ask before `deal`.
  ATTN_HD float nanoseconds() const {
    // A worker starts an item while its loads are in flight, so each charge counts as one granule.
    const int64_t cost = cost_ - int64_t{units_} * (charge_ - 1);
    return static_cast<float>(cost) * static_cast<float>(granule_.value * p_.workspace.team_size) *
           p_.workspace.decode.key_nanoseconds;
  }

  // Uses at most `teams` teams, and returns how many get work.
  template <class Block>
  ATTN_HD int32_t deal(const Block& block, int32_t teams) {
    if (units_ == 0) return 0;
    if (prefers_even_parts(teams)) return cut_even_parts(block, teams);
    share_ = divided<int64_t>(cost_ + teams - 1, teams);
    // A slightly longer share that holds a whole number of average units avoids splits. That gains
    // more than the few teams that it leaves idle.
    const int64_t unsplit =
        divided(units_ + teams - 1, teams) * divided<int64_t>(cost_ + units_ - 1, units_);
    if (unsplit <= share_ + share_ / kUnsplitSlack) share_ = unsplit;
    share_ = greater<int64_t>(share_, charge_ + granule_.ceiling(kMinWorkerKeys));
    teams_ = static_cast<int32_t>(divided(cost_ + share_ - 1, share_));
    return teams_;
  }

  template <class Block>
  ATTN_HD void write_items(const Block& block, Tally& tally) const {
    // If only units that cross into another team's stretch need a merge, the boundaries between
    // teams lead to them all. That spares the leading block a visit to each of many units.
    const bool teams_merge = !has_own_partials_ && units_ > block.threads();
    const bool units_merge = block.leads() && !teams_merge;
    const Stride stride = block.stride(block.thread());
    const int32_t end = block.stores_items() || units_merge ? units_ : 0;
    for (int32_t index = stride.first; index < end; index += stride.step) {
      const Unit unit = find_unit(index);
      if (block.stores_items()) write_piece(unit, unit.first_team);
      if (units_merge && unit.splits.count > 0 && unit.split == 0) write_merge(block, tally, unit);
    }
    if (!block.leads()) return;
    // From the other end of the block, so that small batches do both loops at once.
    for (int32_t t = block.threads() - 1 - block.thread(); t < teams_; t += block.threads()) {
      if (even_parts_) {
        p_.workspace.team_items[t] = {2 * t + 1, 2 * t + 2};
        continue;
      }
      const Unit unit = unit_at(t * share_);
      const bool crosses = start_team(t, unit);
      if (teams_merge && crosses && unit.first_team == t - 1) write_merge(block, tally, unit);
    }
  }

 private:
  // A team's share may grow by one part in this many: to avoid splits, and to have even parts.
  static constexpr int kUnsplitSlack = 8;
  static constexpr int kEvenPartsSlack = 16;
  // Keeps a whole number of parts from being rounded down by a floating-point error.
  static constexpr float kRoundingMargin = 1.0F / 64;

  struct Unit {
    int32_t request;
    int32_t index;
    int32_t split;       // Which of the entry's fixed splits it is.
    int64_t keys_begin;  // Where its keys start on the line.
    int32_t first_team;
    int32_t last_team;
    int32_t head_begin;
    Range rows;
    Splits splits;  // Count 0: it writes the output.
  };

  ATTN_HD bool decodes(int32_t r) const { return ledger_[r].q_len > 0 && !ledger_.is_prefill(r); }

  ATTN_HD int32_t tiles_of(const Entry& entry) const {
    return decode_row_tiles(p_.problem, p_.workspace, entry.q_len);
  }

  // Whether it needs a merge even within one team. It then has partial rows of its own.
  ATTN_HD bool always_merges(int32_t r) const {
    return ledger_[r].splits > 1 || ledger_.prefix_of(r) >= 0;
  }

  // Whether units are never cut where a team's stretch ends.
  ATTN_HD bool has_fixed_splits() const { return p_.problem.batch_invariant || even_parts_; }

  // A decode request's cost, its units, and its own partial rows.
  ATTN_HD Sums needs(int32_t r) const {
    const Entry& entry = ledger_[r];
    const int32_t units = tiles_of(entry) * p_.workspace.head_blocks.value * entry.splits;
    return {int64_t{units} * entry.cost, units,
            always_merges(r) ? entry.q_len * p_.problem.q_heads * entry.splits : 0};
  }

  // `size_up` gives each decode request its splits and their cost.
  template <class Block, class SizeUp>
  ATTN_HD void place(const Block& block, SizeUp size_up) {
    const auto [cost, count, rows] = block.scan(
        requests_,
        [&](int32_t r) {
          if (!decodes(r)) return Sums{};
          size_up(r, ledger_[r]);
          return needs(r);
        },
        [&](int32_t r, Sums& next) {
          Entry& entry = ledger_[r];
          entry.cost_begin = next.large;
          entry.first_unit = next.first;
          entry.partial = next.second;
          if (decodes(r)) next += needs(r);
        });
    cost_ = cost;
    units_ = count;
    has_own_partials_ = rows > 0;
  }

  ATTN_HD bool units_are_equal() const { return int64_t{longest_} * units_ == cost_; }

  ATTN_HD bool prefers_even_parts(int32_t teams) const {
    if (p_.problem.batch_invariant || units_ >= teams) return false;
    // Parts are rounded down, which for unequal units may leave a team idle for each unit.
    const int32_t busy = units_are_equal() ? divided(teams, units_) * units_ : teams - units_;
    const float share = rough_ratio(static_cast<float>(cost_), static_cast<float>(teams));
    const float part = rough_ratio(static_cast<float>(cost_), static_cast<float>(busy));
    const auto second_item =
        static_cast<float>(granule_.ceiling(p_.workspace.decode.second_item_cost));
    return part - share <= greater(share / kEvenPartsSlack, second_item);
  }

  // Each unit gets one team, and its share of the others, rounded down.
  template <class Block>
  ATTN_HD int32_t cut_even_parts(const Block& block, int32_t teams) {
    const float spare = static_cast<float>(teams - units_) + kRoundingMargin;
    const float teams_per_cost = rough_ratio(spare, static_cast<float>(cost_));
    const auto parts_for = [&](int32_t cost) {
      const int32_t keys = (cost - charge_) * granule_.value;
      const int32_t most = keys > kWholeKeys ? ceil_div(keys, kMinWorkerKeys) : 1;
      return lesser(1 + static_cast<int32_t>(static_cast<float>(cost) * teams_per_cost), most);
    };
    if (units_are_equal()) {
      // All get the same parts, so their places follow from the first scan.
      const int32_t parts = parts_for(longest_);
      for (int32_t r = requests_.begin + block.thread(); r < requests_.end; r += block.threads()) {
        Entry& entry = ledger_[r];
        entry.cost_begin = entry.first_unit *= parts;
        entry.partial = entry.first_unit * decode_slot_rows(p_.problem, p_.workspace);
        if (!decodes(r)) continue;
        entry.splits = parts;
        entry.cost = 1;
      }
      units_ *= parts;
      block.sync();
    } else {
      place(block, [&](int32_t /*r*/, Entry& entry) {
        entry.splits = parts_for(entry.cost);
        entry.cost = 1;
      });
    }
    even_parts_ = has_own_partials_ = true;
    teams_ = units_;
    return teams_;
  }

  ATTN_HD Range tile_rows(int32_t q_len, int32_t tile) const {
    const int32_t height = p_.workspace.decode.rows;
    const int32_t group = p_.problem.group.value;
    if (!p_.problem.sparse()) return {tile * height, lesser(q_len * group, (tile + 1) * height)};
    const int32_t per_token = p_.workspace.decode_cuts.rows.ceiling(group);
    const int32_t token = divided(tile, per_token);
    const int32_t token_rows = token * group;
    const int32_t begin = token_rows + (tile - token * per_token) * height;
    return {begin, lesser(token_rows + group, begin + height)};
  }

  ATTN_HD Unit unit_of(int32_t r, int32_t local) const {
    const Workspace& ws = p_.workspace;
    const Entry& entry = ledger_[r];
    const int64_t cost = entry.cost;
    const int32_t tile_and_heads = divided(local, entry.splits);
    Unit unit{};
    unit.request = r;
    unit.index = entry.first_unit + local;
    unit.split = local - tile_and_heads * entry.splits;
    unit.head_begin = ws.head_blocks.remainder(tile_and_heads) * ws.team_size;
    unit.rows = tile_rows(entry.q_len, ws.head_blocks.quotient(tile_and_heads));
    // A unit without keys has only its charge, and must still start inside the line.
    unit.keys_begin = entry.cost_begin + local * cost + lesser<int64_t>(charge_, cost - 1);
    unit.first_team = unit.last_team = static_cast<int32_t>(divided(unit.keys_begin, share_));
    if (!has_fixed_splits() && ledger_.keys(r).size() > kWholeKeys) {
      unit.last_team = static_cast<int32_t>(divided(unit.keys_begin + cost - charge_ - 1, share_));
    }
    if (!always_merges(r) && unit.last_team == unit.first_team) return unit;

    const int32_t height = unit.rows.size();
    const int32_t rows_before = unit.rows.begin * p_.problem.kv_heads + unit.head_begin * height;
    const int32_t own = entry.partial + (always_merges(r) ? rows_before * entry.splits : 0);
    if (has_fixed_splits()) {
      unit.splits = {own, entry.splits, ws.team_size * height, height};
    } else {
      // Partial rows come in slots of one item's size. The piece in team t takes slot
      // first_team + t, which no other unit's piece does.
      const int32_t slot = decode_slot_rows(p_.problem, ws);
      unit.splits = {own + 2 * unit.first_team * slot, unit.last_team - unit.first_team + 1, slot,
                     height};
    }
    return unit;
  }

  ATTN_HD Unit find_unit(int32_t index) const {
    // With one unit for each request, the first guess is right.
    int32_t r = lesser(requests_.begin + index, requests_.end - 1);
    if (ledger_[r].first_unit != index || !decodes(r)) {
      r = last_where(requests_, [&](int32_t i) { return ledger_[i].first_unit <= index; });
    }
    return unit_of(r, index - ledger_[r].first_unit);
  }

  // The unit that covers a point of the line.
  ATTN_HD Unit unit_at(int64_t point) const {
    const int32_t r =
        last_where(requests_, [&](int32_t i) { return ledger_[i].cost_begin <= point; });
    const Entry& entry = ledger_[r];
    return unit_of(r, static_cast<int32_t>(divided<int64_t>(point - entry.cost_begin, entry.cost)));
  }

  ATTN_HD void write_piece(const Unit& unit, int32_t team) const {
    const Problem& problem = p_.problem;
    const Entry& entry = ledger_[unit.request];
    Item item = ledger_.whole(unit.request);
    item.row_begin = unit.rows.begin;
    item.row_count = unit.rows.size();
    item.head_begin = unit.head_begin;
    item.keys = even_split(item.keys, granule_, unit.split, entry.splits);
    if (unit.last_team > unit.first_team) {
      const Range all = granules_of(item.keys, granule_);
      const auto key_at = [&](int32_t t) {
        return (all.begin + static_cast<int32_t>(
                                clamped<int64_t>(t * share_ - unit.keys_begin, 0, all.size()))) *
               granule_.value;
      };
      item.keys = intersection(item.keys, {key_at(team), key_at(team + 1)});
    }
    // Leave out keys that no token of this tile sees. A dense batch-invariant plan does not: tile
    // heights vary with the capacities, and the range of keys decides the bits.
    if (tiles_of(entry) > 1 && (problem.sparse() || !problem.batch_invariant) &&
        !item.keys.empty()) {
      const Range tokens{problem.group.quotient(unit.rows.begin),
                         problem.group.quotient(unit.rows.end - 1) + 1};
      const Range seen = keys_for(problem, p_.masks, item, tokens);
      item.stored = problem.sparse() ? intersection(item.stored, seen) : item.stored;
      const int32_t position = item.kv_len - item.q_len + tokens.begin;
      item.keys = intersection(item.keys, problem.sparse() ? list_places(problem, position) : seen);
    }
    if (unit.splits.count > 0) {
      const int32_t piece = unit.split + team - unit.first_team;
      item.partial = unit.splits.first + piece * unit.splits.split_stride;
      item.partial_head_stride = unit.splits.head_stride;
    }
    p_.workspace.decode_items[unit.index + team + 1] = item;
  }

  template <class Block>
  ATTN_HD void write_merge(const Block& block, Tally& tally, const Unit& unit) const {
    const int32_t q_begin = ledger_[unit.request].q_begin;
    Merge merge{.q_begin = q_begin,
                .row_begin = unit.rows.begin,
                .row_count = unit.rows.size(),
                .head_begin = unit.head_begin,
                .head_count = p_.workspace.team_size,
                .own = unit.splits};
    if (ledger_.prefix_of(unit.request) >= 0) {
      const Entry& prefix = ledger_[ledger_.prefix_of(unit.request)];
      const int32_t group = p_.problem.group.value;
      const int32_t rows = prefix.q_len * group;
      const int32_t row = (q_begin - prefix.q_begin) * group + unit.rows.begin;
      merge.prefix = {prefix.partial + unit.head_begin * rows + row, prefix.splits,
                      p_.problem.kv_heads * rows, rows};
    }
    *add_merges(block, p_.workspace, tally, merge, 1) = merge;
  }

  // Writes the boundary between team t and the one before, at which `unit` lies. Returns whether
  // the unit has keys on both sides.
  ATTN_HD bool start_team(int32_t t, const Unit& unit) const {
    Range* teams = p_.workspace.team_items;
    const int32_t started = unit.index + (unit.first_team < t ? 1 : 0);
    const bool crosses = unit.first_team < t && t <= unit.last_team;
    if (crosses) write_piece(unit, t);
    teams[t].begin = started + t + (crosses ? 0 : 1);
    if (t > 0) teams[t - 1].end = started + t;
    if (t == teams_ - 1) teams[t].end = units_ + t + 1;
    return crosses;
  }

  const ScheduleParams& p_;
  const Ledger& ledger_;
  Range requests_;
  const Divisor& granule_;
  int32_t charge_;       // In granules, as is all cost.
  int32_t longest_ = 0;  // The cost of a unit.
  bool even_parts_ = false;
  bool has_own_partials_ = false;  // Some request may always merge.
  int64_t cost_ = 0;
  int32_t units_ = 0;
  int64_t share_ = 1;
  int32_t teams_ = 0;
};

}  // namespace attn
