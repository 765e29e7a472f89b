// The form for a few rows, as in decode, which memory bounds. Lanes hold neighbouring values of a
// head, so K and V go from the cache straight into registers while the next rows are fetched.
#pragma once

#include "kernels/cpu/simd/fetcher.h"

namespace attn::cpu::ATTN_SIMD::narrow {

constexpr int kPanelRows = 16;
constexpr int kBlockRows = 4;

// A block's accumulators for each of its rows. They leave registers for its other operands.
template <int kRows>
constexpr int kBlockWidth = 4 * kRows + 4 <= kRegisters ? 4 : 2;

inline int row_blocks(const Panel& panel) { return (panel.rows + kBlockRows - 1) / kBlockRows; }

template <class Visitor>
void in_row_blocks(const Panel& panel, const Visitor& visit) {
  in_blocks<kBlockRows, 3, 2, 1>(0, panel.rows, visit);
}

// The scores of kRows rows against kLanes keys. They are multiplied lane by lane, and the sums of
// the lanes are taken together. The fetcher goes in and out by value, which keeps it in registers.
template <class Type, int kRows>
Fetcher score_block(const float* q, const char* const* keys, ptrdiff_t dim, Fetcher fetcher,
                    float* scores) {
  constexpr int kKeys = kBlockWidth<kRows>;
  Vec all[kRows][kLanes];
  for (int first = 0; first < kLanes; first += kKeys) {
    Vec dots[kRows][kKeys];
    ATTN_UNROLL for (auto& row : dots) { ATTN_UNROLL for (Vec& dot : row) dot = splat(0); }
    for (ptrdiff_t run = 0; run < dim; run += kMaxLanes) {
      fetcher.follow<Type, kKeys * kMaxLanes>();
      ATTN_UNROLL for (ptrdiff_t i = run; i < run + kMaxLanes; i += kLanes) {
        ATTN_UNROLL for (int n = 0; n < kKeys; ++n) {
          const Vec key = Type::load(keys[first + n], i);
          ATTN_UNROLL for (int r = 0; r < kRows; ++r) {
            dots[r][n] = mul_add(load(q + r * dim + i), key, dots[r][n]);
          }
        }
      }
    }
    ATTN_UNROLL for (int r = 0; r < kRows; ++r) {
      ATTN_UNROLL for (int n = 0; n < kKeys; ++n) all[r][first + n] = dots[r][n];
    }
  }
  for (ptrdiff_t r = 0; r < kRows; ++r) store(scores + r * kTileKeys, sums_of_lanes(all[r]));
  return fetcher;
}

inline void score(const Panel& panel, const TileRows& k, float* scores) {
  Fetcher fetcher(k, row_blocks(panel));
  visit_stored(k.dtype, [&]<class Type>(Type) {
    for (int key = 0; key < k.count; key += kLanes) {
      in_row_blocks(panel, [&]<int kRows>(ptrdiff_t row, Count<kRows>) {
        fetcher = score_block<Type, kRows>(panel.q + row * k.dim, k.rows + key, k.dim, fetcher,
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

// Updates kVectors vectors, from value `i` on, of each of kRows rows of `out`.
template <class Type, int kRows, int kVectors>
Fetcher accumulate_block(const float* weights, const Vec* decays, const TileRows& v, ptrdiff_t i,
                         Fetcher fetcher, float* out) {
  Vec sums[kRows][kVectors];
  ATTN_UNROLL for (auto& row : sums) { ATTN_UNROLL for (Vec& sum : row) sum = splat(0); }
  for (ptrdiff_t key = 0; key < v.count; ++key) {
    fetcher.follow<Type, kVectors * kLanes>();
    ATTN_UNROLL for (ptrdiff_t n = 0; n < kVectors; ++n) {
      const Vec value = Type::load(v.rows[key], i + n * kLanes);
      ATTN_UNROLL for (ptrdiff_t r = 0; r < kRows; ++r) {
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
  return fetcher;
}

inline void accumulate(const Panel& panel, float* scores, const TileRows& v) {
  Vec decays[kPanelRows];
  for (ptrdiff_t row = 0; row < panel.rows; ++row) {
    decays[row] = weigh(scores + row * kTileKeys, v.count, panel.max[row], panel.sum[row]);
  }
  Fetcher fetcher(v, row_blocks(panel));
  visit_stored(v.dtype, [&]<class Type>(Type) {
    in_row_blocks(panel, [&]<int kRows>(ptrdiff_t row, Count<kRows>) {
      const auto update = [&]<int kVectors>(ptrdiff_t vector, Count<kVectors>) {
        fetcher = accumulate_block<Type, kRows, kVectors>(scores + row * kTileKeys, decays + row, v,
                                                          vector * kLanes, fetcher,
                                                          panel.out + row * v.dim);
      };
      in_blocks<kBlockWidth<kRows>, 1>(0, v.dim / kLanes, update);
    });
  });
}

}  // namespace attn::cpu::ATTN_SIMD::narrow
