// The softmax of a thread's two rows. They meet only one block, so it has a single step.
#pragma once

#include "kernels/sm90/block_prefill/rows.h"
#include "kernels/sm90/common/scores.h"
#include "kernels/sm90/common/softmax.h"

namespace attn::sm90::block_prefill {

using Scores = float[kBlockKeys / 2];

ATTN_DEVICE void mask(Scores& s, const Row (&rows)[2]) {
  const int fewest = lesser(rows[0].visible.size(), rows[1].visible.size());
  if (!__any_sync(kAllLanes, fewest < kBlockKeys)) [[likely]]
    return;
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

// Turns scores into weights, of which a row's largest is 2^kLift. `totals` get the thread's share
// of each sum.
template <int kLift>
ATTN_DEVICE void weigh(Scores& s, const Row (&rows)[2], RowTotal (&totals)[2]) {
  float scales[2];
  float tops[2];
  float peaks[2];  // The largest logits, or 0 for a row that sees nothing.
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    // A product of tiny scales may have become 0, which would turn -inf into NaN.
    scales[h] = rows[h].scale < FLT_MIN ? FLT_MIN : rows[h].scale * kLog2e;
    tops[h] = row_max(reduce_row<4>(s, h, [](float a, float b) { return fmaxf(a, b); }));
    totals[h].base2 = fmaf(tops[h], scales[h], -kLift);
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
    totals[h].sum = reduce_row<2>(s, h, [](float a, float b) { return a + b; });
}

}  // namespace attn::sm90::block_prefill
