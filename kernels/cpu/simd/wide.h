// The form for many rows, as in prefill, which arithmetic bounds. Lanes hold query rows and single
// values of K and V are broadcast, so neither is transposed and the softmax never crosses lanes.
#pragma once

#include "kernels/cpu/simd/vec.h"

namespace attn::cpu::ATTN_SIMD::wide {

constexpr int kVectors = kRegisters / 8;  // Across a panel.
constexpr int kPanelRows = kVectors * kLanes;
constexpr int kBlockLines = 6;  // Its accumulators take three quarters of the registers.

static_assert(kMaxPanelRows % kPanelRows == 0);

// kLines lines of the product of `factor(line, step)` and `matrix`, which is [steps][kPanelRows].
// Only the first kUsed vectors of the panel are computed, and each goes to emit(line, vector, sum).
template <int kLines, int kUsed, class Factor, class Emit>
void multiply(const Factor& factor, const float* matrix, int steps, const Emit& emit) {
  Vec sums[kLines][kUsed];
  ATTN_UNROLL for (auto& line : sums) { ATTN_UNROLL for (Vec& sum : line) sum = splat(0); }
  for (ptrdiff_t step = 0; step < steps; ++step, matrix += kPanelRows) {
    ATTN_UNROLL for (ptrdiff_t line = 0; line < kLines; ++line) {
      const Vec scalar = splat(factor(line, step));
      ATTN_UNROLL for (ptrdiff_t n = 0; n < kUsed; ++n) {
        sums[line][n] = mul_add(scalar, load(matrix + n * kLanes), sums[line][n]);
      }
    }
  }
  ATTN_UNROLL for (ptrdiff_t line = 0; line < kLines; ++line) {
    ATTN_UNROLL for (ptrdiff_t n = 0; n < kUsed; ++n) emit(line, n, sums[line][n]);
  }
}

inline float value_at(const TileRows& tile, ptrdiff_t key, ptrdiff_t i) {
  return reinterpret_cast<const float*>(tile.rows[key])[i];
}

// Calls visit(Count<vectors>()) with enough vectors for the panel's rows.
template <class Visitor>
void visit_width(const Panel& panel, const Visitor& visit) {
  if (panel.rows <= kPanelRows / 2) return visit(Count<kVectors / 2>());
  visit(Count<kVectors>());
}

inline void score(const Panel& panel, const TileRows& k, float* scores) {
  visit_width(panel, [&]<int kUsed>(Count<kUsed>) {
    in_blocks<kBlockLines, 4, 2>(0, k.count, [&]<int kLines>(int key, Count<kLines>) {
      fetch(k.ahead, key, key + kLines);
      multiply<kLines, kUsed>(
          [&](ptrdiff_t line, ptrdiff_t i) { return value_at(k, key + line, i); }, panel.q, k.dim,
          [=](ptrdiff_t line, ptrdiff_t n, Vec dot) {
            store(scores + (key + line) * kPanelRows + n * kLanes, dot);
          });
    });
  });
}

// Turns scores into weights, and gives the factors for what the rows have accumulated so far.
template <int kUsed>
void weigh(const Panel& panel, float* scores, ptrdiff_t count, Vec (&decays)[kUsed]) {
  Vec tops[kUsed];
  ATTN_UNROLL for (ptrdiff_t n = 0; n < kUsed; ++n) tops[n] = load(panel.max + n * kLanes);
  for (ptrdiff_t key = 0; key < count; ++key) {
    ATTN_UNROLL for (ptrdiff_t n = 0; n < kUsed; ++n) {
      tops[n] = larger(tops[n], load(scores + key * kPanelRows + n * kLanes));
    }
  }
  for (ptrdiff_t n = 0; n < kUsed; ++n) {
    const Vec reference = reference_for(tops[n]);
    Vec total = splat(0);
    for (ptrdiff_t key = 0; key < count; ++key) {
      float* at = scores + key * kPanelRows + n * kLanes;
      const Vec weights = weight_of(load(at) - reference);
      store(at, weights);
      total = total + weights;
    }
    decays[n] = weight_of(load(panel.max + n * kLanes) - reference);
    store(panel.max + n * kLanes, tops[n]);
    store(panel.sum + n * kLanes, mul_add(load(panel.sum + n * kLanes), decays[n], total));
  }
}

inline void accumulate(const Panel& panel, float* scores, const TileRows& v) {
  visit_width(panel, [&]<int kUsed>(Count<kUsed>) {
    Vec decays[kUsed];
    weigh(panel, scores, v.count, decays);
    in_blocks<kBlockLines, 4, 2>(0, v.dim, [&]<int kLines>(int i, Count<kLines>) {
      fetch(v.ahead, i * v.count / v.dim, (i + kLines) * v.count / v.dim);
      float* out = panel.out + i * kPanelRows;
      multiply<kLines, kUsed>(
          [&](ptrdiff_t line, ptrdiff_t key) { return value_at(v, key, i + line); }, scores,
          v.count,
          [&](ptrdiff_t line, ptrdiff_t n, Vec sum) {
            float* at = out + line * kPanelRows + n * kLanes;
            store(at, mul_add(load(at), decays[n], sum));
          });
    });
  });
}

}  // namespace attn::cpu::ATTN_SIMD::wide
