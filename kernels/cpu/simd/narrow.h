// The form for a few rows, as in decode, which memory bounds. Lanes hold neighbouring values of a
// head, so K and V go from the cache straight into registers while the next rows are fetched.
#pragma once

#include "kernels/cpu/simd/vec.h"

namespace attn::cpu::ATTN_SIMD::narrow {

constexpr int kPanelRows = 16;
constexpr int kBlockRows = kRegisters / 8;  // Each takes four accumulators.

// The sums of neighbouring lanes: those of `low`, then those of `high`.
inline Vec pair_sums(Vec low, Vec high) { return even_lanes(low, high) + odd_lanes(low, high); }

template <class Visitor>
void in_row_blocks(const Panel& panel, const Visitor& visit) {
  in_blocks<kBlockRows, kBlockRows - 1, kBlockRows / 2, 1>(0, panel.rows, visit);
}

// The scores of kRows rows against kLanes keys. Four keys at a time are multiplied lane by lane,
// and a tree of pair sums then leaves one key in each lane.
template <class Type, int kRows>
void score_block(const float* q, const TileRows& k, int first, Ahead ahead, float* scores) {
  const ptrdiff_t dim = k.dim;
  Vec quads[kRows][kLanes / 4];
  for (int quad = 0; quad < kLanes / 4; ++quad, first += 4) {
    fetch(ahead, first, first + 4);
    Vec dots[kRows][4];
    ATTN_UNROLL for (auto& row : dots) { ATTN_UNROLL for (Vec& dot : row) dot = splat(0); }
    for (int i = 0; i < dim; i += kLanes) {
      ATTN_UNROLL for (int n = 0; n < 4; ++n) {
        const Vec key = Type::load(k.rows[first + n], i);
        ATTN_UNROLL for (int r = 0; r < kRows; ++r) {
          dots[r][n] = mul_add(load(q + r * dim + i), key, dots[r][n]);
        }
      }
    }
    ATTN_UNROLL for (int r = 0; r < kRows; ++r) {
      quads[r][quad] =
          pair_sums(pair_sums(dots[r][0], dots[r][1]), pair_sums(dots[r][2], dots[r][3]));
    }
  }
  ATTN_UNROLL for (auto& row : quads) {
    for (ptrdiff_t left = kLanes / 8; left > 0; left /= 2) {
      for (ptrdiff_t n = 0; n < left; ++n) row[n] = pair_sums(row[2 * n], row[2 * n + 1]);
    }
    store(scores, row[0]);
    scores += kTileKeys;
  }
}

inline void score(const Panel& panel, const TileRows& k, float* scores) {
  visit_stored(k.dtype, [&]<class Type>(Type) {
    for (int key = 0; key < k.count; key += kLanes) {
      in_row_blocks(panel, [&]<int kRows>(ptrdiff_t row, Count<kRows>) {
        score_block<Type, kRows>(panel.q + row * k.dim, k, key, row == 0 ? k.ahead : Ahead{},
                                 scores + row * kTileKeys + key);
      });
    }
  });
}

// Turns one row's scores into weights. Returns the factor for what it has accumulated so far.
inline Vec weigh(float* scores, int count, float& max, float& sum) {
  for (int key = count; key % kLanes != 0; ++key) scores[key] = -INFINITY;
  const Vec old_max = splat(max);
  Vec top = old_max;
  for (int key = 0; key < count; key += kLanes) top = larger(top, load(scores + key));
  max = largest_lane(top);

  const Vec reference = reference_for(splat(max));
  Vec total = splat(0);
  for (int key = 0; key < count; key += kLanes) {
    const Vec weights = weight_of(load(scores + key) - reference);
    store(scores + key, weights);
    total = total + weights;
  }
  const Vec decay = weight_of(old_max - reference);
  sum = sum * first_lane(decay) + sum_of_lanes(total);
  return decay;
}

// One of the passes over a tile of V. Each fetches an equal share of the rows ahead.
struct Pass {
  int index;
  int count;
};

// Updates kVectors vectors, from value `i` on, of each of kRows rows of `out`.
template <class Type, int kRows, int kVectors>
void accumulate_block(const float* weights, const Vec* decays, const TileRows& v, Pass pass, int i,
                      float* out) {
  Vec sums[kRows][kVectors];
  ATTN_UNROLL for (auto& row : sums) { ATTN_UNROLL for (Vec& sum : row) sum = splat(0); }
  for (int key = 0, due = pass.index; key < v.count; ++key) {
    if (key == due) {
      fetch(v.ahead, key, key + 1);
      due += pass.count;
    }
    ATTN_UNROLL for (int n = 0; n < kVectors; ++n) {
      const Vec value = Type::load(v.rows[key], i + n * kLanes);
      ATTN_UNROLL for (int r = 0; r < kRows; ++r) {
        sums[r][n] = mul_add(splat(weights[r * kTileKeys + key]), value, sums[r][n]);
      }
    }
  }
  ATTN_UNROLL for (ptrdiff_t r = 0; r < kRows; ++r) {
    ATTN_UNROLL for (ptrdiff_t n = 0; n < kVectors; ++n) {
      float* at = out + r * v.dim + i + n * kLanes;
      store(at, mul_add(load(at), decays[r], sums[r][n]));
    }
  }
}

inline void accumulate(const Panel& panel, float* scores, const TileRows& v) {
  Vec decays[kPanelRows];
  for (ptrdiff_t row = 0; row < panel.rows; ++row) {
    decays[row] = weigh(scores + row * kTileKeys, v.count, panel.max[row], panel.sum[row]);
  }
  const int vectors = v.dim / kLanes;
  Pass pass{0, (vectors / 4 + vectors % 4) * ((panel.rows + kBlockRows - 1) / kBlockRows)};
  visit_stored(v.dtype, [&]<class Type>(Type) {
    in_blocks<4, 1>(0, vectors, [&]<int kVectors>(int vector, Count<kVectors>) {
      in_row_blocks(panel, [&]<int kRows>(ptrdiff_t row, Count<kRows>) {
        accumulate_block<Type, kRows, kVectors>(scores + row * kTileKeys, decays + row, v, pass,
                                                vector * kLanes, panel.out + row * v.dim);
        ++pass.index;
      });
    });
  });
}

}  // namespace attn::cpu::ATTN_SIMD::narrow
