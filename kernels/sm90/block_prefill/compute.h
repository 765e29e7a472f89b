// A computing warpgroup. A tile of rows meets only one block, so its softmax has a single step.
#pragma once

#include "kernels/sm90/block_prefill/rows.h"
#include "kernels/sm90/common/scores.h"
#include "kernels/sm90/common/softmax.h"

namespace attn::sm90::block_prefill {

template <class C>
class Computer {
 public:
  ATTN_DEVICE Computer(const RunParams& p, const Round& round, Shared& shared, int warp)
      : p_(p), round_(round), shared_(shared), rows_(p, round, shared, warp), next_(warp / 4) {}

  ATTN_DEVICE void run() {
    RowTile tile = shared_.share.tile(next_);
    int32_t tokens[2];
    rows_.find_tokens(tile, tokens);
    rows_.copy_queries(tile, tokens);
    for (skip_to(uniform(tile.run)); !tile.pairs.empty(); skip_to(uniform(tile.run)))
      tile = take(tile);
  }

 private:
  using Scores = float[kBlockKeys / 2];
  using Outputs = float[kDim / 2];

  // The largest weight is 2^kLift, which keeps small ones exact in fp16. With none, a block's sum
  // of FP8 values stays within fp16 as it is.
  static constexpr float kLift = C::kFp8 ? 0 : 7;

  // Every warp passes through every run's stage.
  ATTN_DEVICE void skip_to(int run) {
    for (; run_ < run; ++run_) {
      shared_.ring.wait_full(place_);
      shared_.ring.release(place_);
    }
  }

  // Returns the next. All reads of shared memory come before a product, which would hold them up.
  ATTN_DEVICE RowTile take(const RowTile& tile) {
    next_ += kGroups;
    const RowTile next = shared_.share.tile(next_);
    const Row rows[2] = {rows_.held(tile, 0), rows_.held(tile, 1)};
    int32_t tokens[2];
    rows_.find_tokens(next, tokens);
    uint32_t q[kDim / 16][4];
    rows_.read_queries(q);

    Scores s;
    shared_.ring.wait_full(place_);
    issue_scores(s, q);
    rows_.copy_queries(next, tokens);
    wgmma_wait<0>();
    pin(s);
    pin(q);

    if (__any_sync(kAllLanes, lesser(rows[0].visible.size(), rows[1].visible.size()) < kBlockKeys))
        [[unlikely]]
      mask(s, rows);
    uint32_t w[kBlockKeys / 16][4];
    float bases[2];
    float sums[2];
    weigh(s, rows, bases, sums);
#pragma unroll
    for (int i = 0; i < kBlockKeys / 4; ++i)
      w[i / 4][i % 4] = pack<C::kValueType>(s[2 * i], s[2 * i + 1]);

    Outputs o;
    issue_values(o, w);
    const RowEnd ends[2] = {end_row(bases[0], row_sum(sums[0]), -INFINITY),
                            end_row(bases[1], row_sum(sums[1]), -INFINITY)};
    wgmma_wait<0>();
    pin(o);
    pin(w);
    // The loader need not wait for the stores.
    if (__any_sync(kAllLanes, next.run > run_)) shared_.ring.release(place_), ++run_;

    const float units[2] = {unit_of(o, 0), unit_of(o, 1)};
#pragma unroll
    for (int h = 0; h < 2; ++h) store(o, h, rows[h], ends[h], units[h]);
    return next;
  }

  ATTN_DEVICE void issue_scores(Scores& s, uint32_t (&q)[kDim / 16][4]) const {
    pin(q);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) {
      const int offset = i / 4 * KvTile::kPanelBytes + i % 4 * 32;
      wgmma<C::kScoreType, false>(s, q[i], Operand(shared_.k[place_.stage]) + offset, i > 0);
    }
    wgmma_commit();
  }

  ATTN_DEVICE void issue_values(Outputs& o, uint32_t (&w)[kBlockKeys / 16][4]) const {
    pin(w);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < kBlockKeys / 16; ++i)
      wgmma<C::kValueType, true>(o, w[i], Operand(shared_.v[place_.stage]) + i * 16 * kPanelRow,
                                 i > 0);
    wgmma_commit();
  }

  ATTN_DEVICE static void mask(Scores& s, const Row (&rows)[2]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      // A bit for each of the thread's values in the columns before that key.
      const auto bits_before = [](int key) {
        const int from_own = key - first_column();
        return __funnelshift_lc(~0U, 0, ((from_own + 7) >> 3) + ((from_own + 6) >> 3));
      };
      const uint32_t seen = bits_before(rows[h].visible.end) & ~bits_before(rows[h].visible.begin);
#pragma unroll
      for (int n = 0; n < kBlockKeys / 4; ++n)
        s[in_half(n, h)] = (seen & 1U << n) != 0 ? s[in_half(n, h)] : -INFINITY;
    }
  }

  // Turns scores into weights, 2^(logit - base), and adds up the thread's.
  ATTN_DEVICE static void weigh(Scores& s, const Row (&rows)[2], float (&bases)[2],
                                float (&sums)[2]) {
    float scales[2];
    float tops[2];
    float peaks[2];  // The largest logits, or 0 for a row that sees nothing.
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      // A product of tiny scales may have become 0, which would turn -inf into NaN.
      scales[h] = rows[h].scale < FLT_MIN ? FLT_MIN : rows[h].scale * kLog2e;
      tops[h] = row_max(reduce_row<4>(s, h, [](float a, float b) { return fmaxf(a, b); }));
      bases[h] = fmaf(tops[h], scales[h], -kLift);
      if (tops[h] == -INFINITY) tops[h] = 0;
      peaks[h] = tops[h] * scales[h];
    }
    if (__any_sync(kAllLanes, fmaxf(fabsf(peaks[0]), fabsf(peaks[1])) > kHugeLogit)) [[unlikely]] {
      const bool is_huge[2] = {fabsf(peaks[0]) > kHugeLogit, fabsf(peaks[1]) > kHugeLogit};
#pragma unroll
      for (int i = 0; i < kBlockKeys / 2; ++i) s[i] -= is_huge[i / 2 % 2] ? tops[i / 2 % 2] : 0;
      for (int h = 0; h < 2; ++h) peaks[h] = is_huge[h] ? 0 : peaks[h];
    }
#pragma unroll
    for (int i = 0; i < kBlockKeys / 2; ++i)
      s[i] = weight_of(fmaf(s[i], scales[i / 2 % 2], kLift - peaks[i / 2 % 2]));
#pragma unroll
    for (int h = 0; h < 2; ++h)
      sums[h] = reduce_row<2>(s, h, [](float a, float b) { return a + b; });
  }

  // One that brings the largest value in half h of the accumulator within the range of fp16.
  ATTN_DEVICE static float unit_of(const Outputs& o, int h) {
    if constexpr (C::kFp8) return 1;
    const float largest =
        reduce_row<2>(o, h, [](float a, float b) { return fmaxf(fabsf(a), fabsf(b)); });
    return fmaxf(row_max(largest) * 0x1p-15F, FLT_MIN);
  }

  ATTN_DEVICE void store(const Outputs& o, int h, const Row& row, RowEnd end, float unit) const {
    if (row.partial < 0) return;
    if (lane_id() % 4 == 0) round_.weights[row.partial] = {end.lse2, unit * end.factor};
    const auto scaled = [gain = __fdividef(1, unit)](float x) { return C::kFp8 ? x : x * gain; };
    char* const target = round_.values + (row.values + lane_id() % 4 * kChunk);
    __builtin_assume(__isGlobal(target));
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      Packed<uint32_t, 4> words;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* const two = o + in_half(8 * quarter + 2 * i, h);
        words.part[i] = pack<ATTN_DTYPE_F16>(scaled(two[0]), scaled(two[1]));
      }
      store_as(target + quarter * p_.problem.group.value * kQuarterBytes, words);
    }
  }

  const RunParams& p_;
  const Round& round_;
  Shared& shared_;
  WarpRows rows_;
  int next_;              // The number of the next tile.
  int run_ = 0;           // The first that the warp has not released,
  Place<kStages> place_;  // and its stage.
};

}  // namespace attn::sm90::block_prefill
