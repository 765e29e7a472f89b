// A wave's online softmax, with the two products around it.
#pragma once

#include "kernels/common/output.h"
#include "kernels/portable/config.h"

namespace attn::portable {

// A row keeps its maximum until a logit passes it by this much, in base 2. The output is then
// seldom rescaled, and weights of up to 256 round as well as any.
constexpr float kMaximumSlack = 8;

// Up to this size, rounding a row's largest logit changes its weights by less than 2^-17.
constexpr float kModestLogit = 256;

// Adds all of a wave's rows times one fragment of columns to `sums`.
template <class C>
ATTN_DEVICE void multiply_rows(float (&sums)[C::kLaneRows][4],
                               const typename C::Wave::Operand (&rows)[C::kRowFragments],
                               const typename C::Wave::Operand& columns) {
#pragma unroll
  for (int m = 0; m < C::kRowFragments; ++m) {
    C::Wave::multiply(&sums[m * C::Wave::kLaneRows], rows[m], columns);
  }
}

template <class C>
ATTN_DEVICE void add_scores(typename C::Scores& scores, typename C::KTile q, typename C::KTile k) {
  using Wave = typename C::Wave;
#pragma unroll
  for (int d = 0; d < C::kDimQk / kFragment; ++d) {
    typename Wave::Operand rows[C::kRowFragments];
#pragma unroll
    for (int m = 0; m < C::kRowFragments; ++m)
      rows[m] = Wave::load_queries(q.from(m * kFragment), d);
#pragma unroll
    for (int n = 0; n < C::kKeyFragments; ++n) {
      multiply_rows<C>(scores[n], rows, Wave::load_keys(k.from(n * kFragment), d));
    }
  }
}

template <class C>
struct Softmax {
  using Wave = typename C::Wave;

  float scale2[C::kLaneRows];   // Turns a score into a base-2 logit.
  float maximum[C::kLaneRows];  // A score. -inf until the row sees a key.
  float sum[C::kLaneRows];      // Over the lane's own columns.
  typename C::Values values = {};

  ATTN_DEVICE explicit Softmax(const Task<C>& task) {
    const RunParams& p = task.p;
    const float scale = p.problem.scale * kLog2e * task.scale(p.kv.k_scale, task.head);
#pragma unroll
    for (int r = 0; r < C::kLaneRows; ++r) {
      scale2[r] = scale * task.scale(p.q_scale, task.place(task.lane_row(r)).head);
      maximum[r] = -INFINITY;
      sum[r] = 0;
    }
  }

  // Turns scores into weights.
  ATTN_DEVICE void weigh(typename C::Scores& scores) {
    float tops[C::kLaneRows];
    float origins[C::kLaneRows];  // The logits that have weight 1.
    bool usual = true;
#pragma unroll
    for (int r = 0; r < C::kLaneRows; ++r) {
      tops[r] = scores[0][r][0];
#pragma unroll
      for (int c = 1; c < kColumns; ++c) tops[r] = fmaxf(tops[r], scores[c / 4][r][c % 4]);
      origins[r] = maximum[r] * scale2[r];
      usual &= !passes(r, tops[r]) & (fabsf(origins[r]) <= kModestLogit);
    }
    if (Wave::any(!usual)) rebase(scores, tops, origins);
#pragma unroll
    for (int r = 0; r < C::kLaneRows; ++r) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        float& x = scores[c / 4][r][c % 4];
        x = weight_of(fmaf(x, scale2[r], -origins[r]));
        sum[r] += x;
      }
    }
  }

  ATTN_DEVICE void add_values(const typename C::Scores& weights, typename C::VTile v) {
#pragma unroll
    for (int k = 0; k < C::kKeyFragments; ++k) {
      typename Wave::Operand rows[C::kRowFragments];
#pragma unroll
      for (int m = 0; m < C::kRowFragments; ++m) {
        rows[m] = Wave::narrow(&weights[k][m * Wave::kLaneRows]);
      }
#pragma unroll
      for (int n = 0; n < C::kValueFragments; ++n) {
        multiply_rows<C>(values[n], rows, Wave::load_values(v.from(k * kFragment), n));
      }
    }
  }

 private:
  static constexpr int kColumns = 4 * C::kKeyFragments;

  ATTN_DEVICE bool passes(int r, float score) const {
    return (score - maximum[r]) * scale2[r] > kMaximumSlack;
  }

  // Raises the maxima that are passed. Where one is new or huge, it is subtracted from the row's
  // scores, which is exact at the maximum. Other rows get the bits that they would without this.
  ATTN_DEVICE void rebase(typename C::Scores& scores, const float (&tops)[C::kLaneRows],
                          float (&origins)[C::kLaneRows]) {
#pragma unroll
    for (int r = 0; r < C::kLaneRows; ++r) {
      const float top = across_row<Wave>(tops[r], [](float a, float b) { return fmaxf(a, b); });
      const bool raised = passes(r, top);
      const float factor = raised ? weight_of((maximum[r] - top) * scale2[r]) : 1;
      maximum[r] = raised ? top : maximum[r];

      const bool subtracts = raised || !(fabsf(origins[r]) <= kModestLogit);
      const float shift = subtracts && maximum[r] != -INFINITY ? maximum[r] : 0;
      origins[r] = subtracts ? 0 : origins[r];
#pragma unroll
      for (int c = 0; c < kColumns; ++c) scores[c / 4][r][c % 4] -= shift;

      sum[r] *= factor;
#pragma unroll
      for (int c = 0; c < 4 * C::kValueFragments; ++c) values[c / 4][r][c % 4] *= factor;
    }
  }
};

}  // namespace attn::portable
