// Online softmax for the two rows that a thread holds of an accumulator.
//
// Weights are measured from a `peak` score that is raised only when a score passes it by a factor
// of 256, so that after a row's first tile its output is almost never rescaled.
#pragma once

#include <cfloat>

#include "kernels/common/output.h"
#include "kernels/sm90/ptx/mma.h"

namespace attn::sm90 {

// A row's result so far: `sum` adds up 2^(logit - base2) over its keys.
struct RowTotal {
  float base2;  // -inf if it has seen nothing.
  float sum;
};

// Past this logit, rounding a row's largest score times its scale could push a weight out of range.
constexpr float kHugeLogit = 65536;

// Combines the values in half h of an accumulator, in several chains that do not wait for each
// other.
template <int kChains, int kValues, class Combine>
ATTN_DEVICE float reduce_row(const float (&s)[kValues], int h, Combine combine) {
  float chains[kChains];
#pragma unroll
  for (int n = 0; n < kValues / 2; ++n) {
    const float value = s[n / 2 * 4 + 2 * h + n % 2];
    chains[n % kChains] = n < kChains ? value : combine(chains[n % kChains], value);
  }
#pragma unroll
  for (int n = 1; n < kChains; ++n) chains[0] = combine(chains[0], chains[n]);
  return chains[0];
}

// kRoughSums adds the weights in fp16, two at a time, which is as exact as FP8 scores need.
template <bool kRoughSums = false>
class Softmax {
 public:
  // Starts two rows, whose logits are their scores times these positive scales.
  ATTN_DEVICE void start(const float (&scales)[2]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      // A product of tiny scales may have become 0, which would turn -inf into NaN.
      scale2_[h] = scales[h] < FLT_MIN ? FLT_MIN : scales[h] * kLog2e;
      peak_[h] = -INFINITY;
      offset_[h] = 0;
      sum_[h] = 0;
    }
    huge_ = false;
    positive_ = false;
    settled_ = false;
  }

  // Turns scores into weights. Returns whether the warp must then multiply its output by `rescale`.
  template <int kValues>
  ATTN_DEVICE bool weigh(float (&s)[kValues], float (&rescale)[2]) {
    float top[2];
    if (kValues > 16 && positive_) {
      // One instruction finds the largest of three integers, and positive floats order as their
      // bits do. A negative score may come out as 0, which is no more than the peak either.
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        int tops[2] = {0, 0};
#pragma unroll
        for (int i = 2 * h; i < kValues; i += 4) {
          tops[i / 4 % 2] =
              __vimax3_s32(tops[i / 4 % 2], __float_as_int(s[i]), __float_as_int(s[i + 1]));
        }
        top[h] = __int_as_float(greater(tops[0], tops[1]));
      }
    } else {
#pragma unroll
      for (int h = 0; h < 2; ++h)
        top[h] = reduce_row<4>(s, h, [](float a, float b) { return fmaxf(a, b); });
    }
    bool passed = false;
#pragma unroll
    for (int h = 0; h < 2; ++h) passed |= (top[h] - peak_[h]) * scale2_[h] > kHeadroom;
    // One branch for both rare cases.
    const bool raised = __any_sync(kAllLanes, passed || huge_);
    if (raised) raise(s, top, rescale);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      s[i] = weight_of(fmaf(s[i], scale2_[i / 2 % 2], offset_[i / 2 % 2]));
    }
    if constexpr (!kRoughSums) {
#pragma unroll
      for (int h = 0; h < 2; ++h)
        sum_[h] += reduce_row<2>(s, h, [](float a, float b) { return a + b; });
    }
    return raised;
  }

  // Turns those weights into the left operands of P V, one for every 16 columns.
  template <attn_dtype kType, int kValues>
  ATTN_DEVICE void pack_weights(uint32_t (&w)[kValues / 8][4], const float (&s)[kValues]) {
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) w[i / 4][i % 4] = pack<kType>(s[2 * i], s[2 * i + 1]);
    if constexpr (kRoughSums) {
      static_assert(kType == ATTN_DTYPE_F16 &&
                    kValues / 4 < 1 << static_cast<int>(16 - kLift - kHeadroom));
#pragma unroll
      for (int h = 0; h < 2; ++h) sum_[h] += rough_sum(w, h);
    }
  }

  // Looking for the largest score takes a seventh of the time, and once the peaks have settled it
  // seldom raises them. So with rough sums a caller may guess the weights from the present peaks,
  // and `weigh` the scores only if it cannot `accept` those.
  ATTN_DEVICE bool has_settled() const { return settled_; }

  template <int kBegin, int kEnd, int kValues>
  ATTN_DEVICE void guess(uint32_t (&w)[kValues / 8][4], const float (&s)[kValues]) const {
#pragma unroll
    for (int i = 4 * kBegin; i < 4 * kEnd; ++i) {
      const auto weight = [&](float x) {
        return weight_of(fmaf(x, scale2_[i % 2], offset_[i % 2]));
      };
      w[i / 4][i % 4] = pack<ATTN_DTYPE_F16>(weight(s[2 * i]), weight(s[2 * i + 1]));
    }
  }

  template <int kSteps>
  ATTN_DEVICE bool accept(const uint32_t (&w)[kSteps][4]) {
    constexpr float kSafeInFp16 = 1 << 15;
    const float sums[] = {rough_sum(w, 0), rough_sum(w, 1)};
    if (__any_sync(kAllLanes, fmaxf(sums[0], sums[1]) > kSafeInFp16)) return false;
    sum_[0] += sums[0];
    sum_[1] += sums[1];
    return true;
  }

  // Where two warps take turns on the same rows, each follows the peaks that the other has set.
  // Returns whether the warp must multiply its output by `rescale`.
  ATTN_DEVICE float2 peaks() const { return {peak_[0], peak_[1]}; }
  ATTN_DEVICE bool follow(float2 peaks, float (&rescale)[2]) {
    if (!__any_sync(kAllLanes, peaks.x != peak_[0] || peaks.y != peak_[1])) return false;
    move_to({peaks.x, peaks.y}, rescale);
    return true;
  }

  // What brings values that were measured from earlier peaks up to the present ones.
  ATTN_DEVICE void rescale_from(float2 peaks, float (&factors)[2]) const {
    factors[0] = rescale_between(peaks.x, peak_[0], 0);
    factors[1] = rescale_between(peaks.y, peak_[1], 1);
  }

  ATTN_DEVICE RowTotal total(int h) const {
    return {fmaf(peak_[h], scale2_[h], -kLift), row_sum(sum_[h])};
  }

 private:
  // The peak has weight 2^kLift, and no weight passes 2^(kLift + kHeadroom), which fp16 can hold,
  // as it must a rough sum.
  static constexpr float kLift = kRoughSums ? 3 : 7;
  static constexpr float kHeadroom = 8;

  template <int kSteps>
  ATTN_DEVICE static float rough_sum(const uint32_t (&w)[kSteps][4], int h) {
    uint32_t sums = add_halves(w[0][h], w[0][h + 2]);
#pragma unroll
    for (int i = 1; i < kSteps; ++i) sums = add_halves(sums, add_halves(w[i][h], w[i][h + 2]));
    return sum_of_halves(sums);
  }

  ATTN_DEVICE float peak_logit(int h) const {
    return peak_[h] == -INFINITY ? 0 : peak_[h] * scale2_[h];
  }
  ATTN_DEVICE bool is_huge(int h) const { return fabsf(peak_logit(h)) > kHugeLogit; }

  ATTN_DEVICE float rescale_between(float from, float to, int h) const {
    return from == to ? 1.0F : weight_of((from - to) * scale2_[h]);
  }

  ATTN_DEVICE void move_to(const float (&peaks)[2], float (&rescale)[2]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      rescale[h] = rescale_between(peak_[h], peaks[h], h);
      sum_[h] *= rescale[h];
      peak_[h] = peaks[h];
      offset_[h] = is_huge(h) ? kLift : kLift - peak_logit(h);
    }
    huge_ = __any_sync(kAllLanes, is_huge(0) || is_huge(1));
    const auto is_wild = [&](int h) { return fabsf(peak_[h] * scale2_[h]) > kHugeLogit; };
    settled_ = kRoughSums && !__any_sync(kAllLanes, is_wild(0) || is_wild(1));
    positive_ = __all_sync(kAllLanes, peak_[0] >= 0 && peak_[1] >= 0);
  }

  template <int kValues>
  ATTN_DEVICE void raise(float (&s)[kValues], const float (&top)[2], float (&rescale)[2]) {
    move_to({fmaxf(peak_[0], row_max(top[0])), fmaxf(peak_[1], row_max(top[1]))}, rescale);
    if (!huge_) return;
    const float shift[2] = {is_huge(0) ? peak_[0] : 0, is_huge(1) ? peak_[1] : 0};
#pragma unroll
    for (int i = 0; i < kValues; ++i) s[i] -= shift[i / 2 % 2];
  }

  float scale2_[2];
  float peak_[2];
  float offset_[2];
  float sum_[2];  // This thread's share.
  bool huge_;
  bool positive_;  // Whether all of the warp's peaks are.
  bool settled_;   // None of them is -inf or huge.
};

template <int kValues>
ATTN_DEVICE void scale_rows(float (&values)[kValues], const float (&factors)[2]) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) values[i] *= factors[i / 2 % 2];
}

}  // namespace attn::sm90
