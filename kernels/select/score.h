// Scores in plain fp32 arithmetic, for the CPU and for any GPU. A thread holds one key at a time,
// and the group's queries lie in memory that its block shares.
#pragma once

#include "kernels/common/packed_row.h"
#include "kernels/select/params.h"

namespace attn::select {

constexpr int32_t kMaxPlainRows = 64;  // A group's tokens times their heads.

struct alignas(16) Queries {
  float values[kMaxPlainRows][kMaxDim];
  float weights[kMaxPlainRows];
};

// A block has `thread`, `threads` and sync(). Its threads form teams of kLanes, with max(x) over
// one.
template <class Block>
class Scorer {
 public:
  ATTN_HD Scorer(const RunParams& p, Block block, Queries& queries)
      : p_(p), problem_(p.problem), block_(block), queries_(queries) {}

  ATTN_HD void run(int32_t worker) const {
    for_each_group(p_, worker, [&](const Group& group, Range tiles) {
      block_.sync();
      load_queries(group);
      block_.sync();
      const int32_t size = p_.workspace.tiling.candidates;
      const int32_t end = lesser(tiles.end * size, problem_.candidates_at(group.last_position()));
      const int32_t lanes = problem_.by_blocks ? Block::kLanes : 1;
      ATTN_ROLLED
      for (int32_t c = tiles.begin * size + block_.thread / lanes; c < end;
           c += block_.threads / lanes) {
        if (problem_.by_blocks) {
          score_block(group, c);
        } else {
          score_entry(group, c);
        }
      }
    });
  }

 private:
  static constexpr int kRun = 8;
  using Key = float[kMaxDim / kRun][kRun];

  ATTN_HD void load_queries(const Group& group) const {
    constexpr int kRuns = kMaxDim / kRun;
    ATTN_ROLLED
    for (int32_t i = block_.thread; i < group.tokens * problem_.heads * kRuns;
         i += block_.threads) {
      const int32_t row = i / kRuns;
      const int32_t first = i % kRuns * kRun;
      const int32_t token = group.first_token + row / problem_.heads;
      const int32_t head = row % problem_.heads;
      float values[kRun] = {};
      if (first < problem_.dim) load_values(p_.q.at(token, head), problem_.q_dtype, first, values);
      store_values(queries_.values[row], ATTN_DTYPE_F32, first, values);
      if (first == 0 && p_.weights) queries_.weights[row] = *p_.weights.at<float>(token, head);
    }
  }

  // Returns its scale. An absent key is zeros.
  ATTN_HD float load_key(Slot slot, Key& key) const {
    ATTN_UNROLLED  // So that the key stays in registers.
        for (int run = 0; run < kMaxDim / kRun; ++run) {
      for (float& value : key[run]) value = 0;
      if (slot.valid() && run * kRun < problem_.dim)
        load_values(p_.kv.k.at(slot, 0), problem_.kv_dtype, run * kRun, key[run]);
    }
    if (!slot.valid() || problem_.row_format == ATTN_ROW_PLAIN) return 1;
    return PackedRow(packed_format(ATTN_ROW_PACKED_132), p_.kv, slot).scale(0);
  }

  ATTN_HD float product(int32_t row, const Key& key) const {
    float sums[kRun] = {};
    ATTN_UNROLLED
    for (int run = 0; run < kMaxDim / kRun; ++run) {
      for (int n = 0; n < kRun; ++n) sums[n] += queries_.values[row][run * kRun + n] * key[run][n];
    }
    float sum = 0;
    for (const float part : sums) sum += part;
    return sum;
  }

  ATTN_HD void score_entry(const Group& group, int32_t entry) const {
    Key key;
    const float scale = load_key(find_key(p_, group.request, entry), key);
    ATTN_ROLLED
    for (int32_t t = 0; t < group.tokens; ++t) {
      float sum = 0;
      ATTN_ROLLED
      for (int32_t row = t * problem_.heads; row < (t + 1) * problem_.heads; ++row) {
        const float x = product(row, key);
        sum += queries_.weights[row] * (x < 0 ? 0 : x);  // Unlike fmaxf, it keeps a NaN.
      }
      p_.ranks_of(group.first_token + t, 0)[entry] = rank_of(scale * sum);
    }
  }

  // The team's first lane keeps each row's best so far in the workspace.
  ATTN_HD void score_block(const Group& group, int32_t block) const {
    const int32_t lane = block_.thread % Block::kLanes;
    const int32_t begin = block * problem_.span.value;
    const int32_t end = lesser(begin + problem_.span.value, group.last_position() + 1);
    ATTN_ROLLED
    for (int32_t first = begin; first < end; first += Block::kLanes) {
      const int32_t position = first + lane;
      Key key;
      const float scale =
          load_key(position < end ? find_key(p_, group.request, position) : Slot{}, key);
      ATTN_ROLLED
      for (int32_t row = 0; row < group.tokens * problem_.heads; ++row) {
        const int32_t t = row / problem_.heads;
        const bool seen = position < end && position <= group.position + t;
        const Rank best = Block::max(seen ? rank_of(scale * product(row, key)) : 0);
        if (lane != 0) continue;
        Rank& kept = p_.ranks_of(group.first_token + t, row % problem_.heads)[block];
        kept = problem_.is_forced(block, group.position + t)
                   ? kForced
                   : greater(best, first > begin ? kept : 0);
      }
    }
  }

  const RunParams& p_;
  const Problem& problem_;
  Block block_;
  Queries& queries_;
};

}  // namespace attn::select
