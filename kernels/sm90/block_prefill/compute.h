// A computing warpgroup. It takes every kGroups-th tile of rows, and stores their partial rows.
#pragma once

#include "kernels/sm90/block_prefill/weights.h"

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
  using Outputs = float[kDim / 2];

  // Lifting the weights keeps small ones exact in fp16. Without it, a block's weighted sum of FP8
  // values needs no unit to stay within fp16.
  static constexpr int kLift = C::kFp8 ? 0 : 7;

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

    mask(s, rows);
    RowTotal totals[2];
    weigh<kLift>(s, rows, totals);
    uint32_t w[kBlockKeys / 16][4];
#pragma unroll
    for (int i = 0; i < kBlockKeys / 4; ++i)
      w[i / 4][i % 4] = pack<C::kValueType>(s[2 * i], s[2 * i + 1]);

    Outputs o;
    issue_values(o, w);
    const RowEnd ends[2] = {end_row(totals[0].base2, row_sum(totals[0].sum), -INFINITY),
                            end_row(totals[1].base2, row_sum(totals[1].sum), -INFINITY)};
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
