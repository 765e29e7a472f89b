// The online softmax of the columns. A tile's keys are spread over the four warps of a warpgroup,
// so they work together only when a logit passes its column's base by too much: after the first
// tile, seldom. The warpgroups take their turns in the order of the tiles.
//
// A packed key's unit is added to its logit, so that a weight stands for the key's share of the
// output. The sums take it out again.
#pragma once

#include "kernels/sm90/mla_fp8/shared.h"

namespace attn::sm90::mla_fp8 {

template <class C>
class ColumnSoftmax {
 public:
  // Before a barrier for both warpgroups.
  ATTN_DEVICE ColumnSoftmax(Shared<C>& shared, int warp) : shared_(shared), warp_(warp) {
    if (ends_column()) shared.bases[column()] = -FLT_MAX;
  }

  // Each warpgroup has a thread for each column.
  ATTN_DEVICE int column() const { return warp_ % 4 * kLanes + lane_id(); }
  ATTN_DEVICE bool has_column() const { return column() < C::kColumns; }
  ATTN_DEVICE bool ends_column() const { return warp_ < 4 && has_column(); }

  // Turns logits into weights. `gains` are one over the units of the thread's two keys.
  // Returns whether it has raised any base.
  ATTN_DEVICE bool weigh(typename C::Fragment& z, const float (&gains)[2], Stage<C>& stage) {
    typename C::OwnColumns bases;
    shared_.bases.read(bases);
    bool passed = false;
#pragma unroll
    for (int n = 0; n < C::kOwnColumns; ++n) passed |= top_of(z, n) - bases[n] > kLimit;
    const bool raised = vote_named(group_barrier(), kWarpgroup, passed);
    if (raised) {
      raise(z, stage.rescales);
      shared_.bases.read(bases);
    }
#pragma unroll
    for (int i = 0; i < C::kColumns / 2; ++i) {
      z[i] = weight_of(z[i] - bases[column_at(i)]);
      sums_[column_at(i)] = fmaf(z[i], gains[i / 2 % 2], sums_[column_at(i)]);
    }
    return raised;
  }

  // After a tile that has raised the bases.
  ATTN_DEVICE void follow(const Columns<C>& rescales) {
    typename C::OwnColumns factors;
    rescales.read(factors);
#pragma unroll
    for (int n = 0; n < C::kOwnColumns; ++n) sums_[n] *= factors[n];
  }

  // Before a barrier for both warpgroups. After it, `total` is that of the thread's column.
  ATTN_DEVICE void share_sums() {
    share(sums_, [](float a, float b) { return a + b; });
  }

  ATTN_DEVICE RowTotal total() const {
    float sum = 0;
#pragma unroll
    for (auto& sums : shared_.of_warps) sum += sums[column()];
    return {shared_.bases[column()], sum};
  }

 private:
  // A column's largest logit gets the weight 2^kLift, and no later one passes 2^kLimit.
  static constexpr float kLift = 7;
  static constexpr float kLimit = 15;

  ATTN_DEVICE int group_barrier() const { return kBothGroups + 1 + warp_ / 4; }

  ATTN_DEVICE static float top_of(const typename C::Fragment& z, int n) {
    return fmaxf(z[in_half(n, 0)], z[in_half(n, 1)]);
  }

  // Two lanes that have the same kCount columns each take half of them, or both take the last two.
  template <int kCount, int kLaneBit, class Combine>
  ATTN_DEVICE static void halve(typename C::OwnColumns& values, Combine combine) {
    constexpr int kHalf = kCount > 2 ? kCount / 2 : 0;
    const bool upper = (lane_id() & kLaneBit) != 0;
#pragma unroll
    for (int n = 0; n < greater(kHalf, 2); ++n) {
      const float low = values[n];
      const float high = values[n + kHalf];
      values[n] = combine(upper ? high : low, from_lane_xor(upper ? low : high, kLaneBit));
    }
  }

  // Stores the warp's result for each column.
  template <class Combine>
  ATTN_DEVICE void share(typename C::OwnColumns& values, Combine combine) {
    halve<C::kOwnColumns, 16>(values, combine);
    halve<C::kOwnColumns / 2, 8>(values, combine);
    halve<C::kOwnColumns / 4, 4>(values, combine);
    const int column = lane_id() / (kLanes * 8 / C::kColumns) * 8 + first_column();
    store_as(&shared_.of_warps[warp_][column], float2{values[0], values[1]});
  }

  ATTN_DEVICE void raise(const typename C::Fragment& z, Columns<C>& rescales) {
    typename C::OwnColumns tops;
#pragma unroll
    for (int n = 0; n < C::kOwnColumns; ++n) tops[n] = top_of(z, n);
    share(tops, [](float a, float b) { return fmaxf(a, b); });
    sync_named(group_barrier(), kWarpgroup);
    if (has_column()) {
      float top = -INFINITY;
#pragma unroll
      for (int n = 0; n < 4; ++n) top = fmaxf(top, shared_.of_warps[warp_ / 4 * 4 + n][column()]);
      float& base = shared_.bases[column()];
      const float raised = top - base > kLimit ? top - kLift : base;
      rescales[column()] = weight_of(base - raised);
      base = raised;
    }
    sync_named(group_barrier(), kWarpgroup);
    follow(rescales);
  }

  Shared<C>& shared_;
  int warp_;
  typename C::OwnColumns sums_ = {};  // Over this thread's keys.
};

}  // namespace attn::sm90::mla_fp8
