// The soft cap, ALiBi and the masks, on a lane's part of one step's scores.
#pragma once

#include "kernels/common/mask.h"
#include "kernels/portable/loader.h"

namespace attn::portable {

template <class C>
class ScoreRules {
 public:
  ATTN_DEVICE ScoreRules(const Task<C>& task, const KeyMap<C>& map) : task_(task), map_(map) {
    if (task.sparse()) return;
    sure_ = task.item.keys;
    if constexpr (C::kPlain) {
      static_assert(C::kWaveRows <= Wave::kLanes);
      const int32_t row = task.first_row() + static_cast<int32_t>(Wave::lane());
      own_ = intersection(sure_, plain_keys(problem(), task.item, task.token(row)));
      // Both ends of a row's keys grow with the row.
      sure_ = {keys_of(C::kWaveRows - 1).begin, keys_of(0).end};
    } else {
#pragma unroll 1
      for (int r = 0; r < C::kLaneRows; ++r) {
        sure_ = intersection(sure_, mask_of(r).sure_keys(problem()));
      }
    }
  }

  // The scores are of the keys from index `first` on.
  ATTN_DEVICE void apply(typename C::Scores& scores, int32_t first) const {
    const bool masked = first < sure_.begin || first + C::kWaveKeys > sure_.end;
    if constexpr (C::kPlain) {
      if (masked) mask_ranges(scores, first);
    } else {
      if (task_.changes_scores()) to_logits(scores);
      if (problem().softcap > 0) cap(scores);
      if (problem().alibi) bias(scores, first);
      if (masked) mask(scores, first);
    }
  }

 private:
  using Wave = typename C::Wave;
  static constexpr int kColumns = 4 * C::kKeyFragments;  // Of each of the lane's rows.
  static_assert(C::kScoreCount <= 64);

  ATTN_DEVICE const Problem& problem() const { return task_.p.problem; }

  ATTN_DEVICE Range keys_of(int32_t wave_row) const {
    return {static_cast<int32_t>(Wave::shuffle(own_.begin, wave_row)),
            static_cast<int32_t>(Wave::shuffle(own_.end, wave_row))};
  }

  ATTN_DEVICE TokenMask mask_of(int r) const {
    const Task<C> task{*Wave::reread(&task_.p), task_.item, task_.head, task_.wave};
    return TokenMask(task.p.problem, task.masks(), task.item, task.token(task.lane_row(r)));
  }

  ATTN_DEVICE static int32_t column(int c) { return (c >> 2) * kFragment + Wave::column(c & 3); }

  ATTN_DEVICE void to_logits(typename C::Scores& scores) const {
#pragma unroll
    for (int r = 0; r < C::kLaneRows; ++r) {
      const float scale = task_.logit_scale(r);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) scores[c / 4][r][c % 4] *= scale;
    }
  }

  ATTN_DEVICE void cap(typename C::Scores& scores) const {
    const float limit = problem().softcap * kLog2e;
#pragma unroll
    for (int i = 0; i < C::kScoreCount; ++i) nth<C>(scores, i) = soft_cap(nth<C>(scores, i), limit);
  }

  // Registers cannot be indexed, so each turn works on row 0 and then moves the next row there.
  ATTN_DEVICE void bias(typename C::Scores& scores, int32_t first) const {
#pragma unroll 1
    for (int r = 0; r < C::kLaneRows; ++r) {
      const float slope = task_.p.alibi_slopes[task_.place(task_.lane_row(r)).head] * kLog2e;
      const TokenMask token = mask_of(r);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const int32_t key = greater(map_.key(task_, first + column(c)), 0);
        const float biased = scores[c / 4][0][c % 4] - slope * token.distance(problem(), key);
#pragma unroll
        for (int i = 1; i < C::kLaneRows; ++i)
          scores[c / 4][i - 1][c % 4] = scores[c / 4][i][c % 4];
        scores[c / 4][C::kLaneRows - 1][c % 4] = biased;
      }
    }
  }

  ATTN_DEVICE void mask_ranges(typename C::Scores& scores, int32_t first) const {
#pragma unroll
    for (int r = 0; r < C::kLaneRows; ++r) {
      const Range keys = keys_of(Task<C>::wave_row(r));
      const int32_t begin = keys.begin - first - column(0);
      const int32_t end = keys.end - first - column(0);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const int32_t i = column(c) - column(0);  // A constant.
        if (i < begin || i >= end) scores[c / 4][r][c % 4] = -INFINITY;
      }
    }
  }

  // A select, not an addition: a key that one row must not see may give any score.
  ATTN_DEVICE void mask(typename C::Scores& scores, int32_t first) const {
    uint64_t seen = 0;
#pragma unroll 1
    for (int r = 0; r < C::kLaneRows; ++r) {
      seen |= uint64_t{columns_seen(mask_of(r), first)} << (r * kColumns);
    }
#pragma unroll
    for (int i = 0; i < C::kScoreCount; ++i) {
      if ((seen >> i & 1U) == 0) nth<C>(scores, i) = -INFINITY;
    }
  }

  // A bit for each of the lane's columns.
  ATTN_DEVICE uint32_t columns_seen(const TokenMask& token, int32_t first) const {
    if (!task_.sparse() && task_.item.tree_len == 0 && task_.item.spans.empty()) {
      const Range keys = token.sure_keys(problem());
      return columns_before(lesser(keys.end, map_.end()) - first) &
             ~columns_before(keys.begin - first);
    }
    uint32_t seen = 0;
#pragma unroll 1
    for (int c = 0; c < kColumns; ++c) {
      const int32_t key = map_.key(task_, first + column(c));
      const bool masked = Wave::reread(&task_.p)->problem.lists_positions();
      if (key >= 0 && (!masked || token.sees(problem(), key))) seen |= 1U << c;
    }
    return seen;
  }

  ATTN_DEVICE static uint32_t columns_before(int32_t end) {
    const auto keys = static_cast<uint32_t>(clamped(end, 0, C::kWaveKeys));
    uint32_t count = keys / kFragment * 4;
#pragma unroll
    for (int c = 0; c < 4; ++c)
      count += Wave::column(c) < static_cast<int>(keys % kFragment) ? 1 : 0;
    return (1U << count) - 1;
  }

  const Task<C>& task_;
  const KeyMap<C>& map_;
  Range own_;   // In a plain instance, lane i has the keys that the wave's row i sees.
  Range sure_;  // Every row of the lane sees these keys.
};

}  // namespace attn::portable
