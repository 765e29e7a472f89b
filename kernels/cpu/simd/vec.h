// Vectors, and the functions of them that both forms use. The build names the namespace ATTN_SIMD
// after the instruction set.
#pragma once

#include "kernels/cpu/simd/tile_math.h"

#ifdef ATTN_SIMD_TARGETS
#include "kernels/cpu/simd/vec_highway.h"
#else
#include "kernels/cpu/simd/vec_plain.h"
#endif

#include <cfloat>
#include <cmath>
#include <cstddef>

// Arrays of vectors stay in registers only if the loops over them vanish.
#define ATTN_UNROLL _Pragma("GCC unroll 16")

namespace attn::cpu::ATTN_SIMD {

static_assert(kLanes >= 4 && kMaxLanes % kLanes == 0);

constexpr int kLineBytes = 64;

// Starts to move a line into the level 2 cache.
[[gnu::always_inline]] inline void fetch_line(const char* at) { __builtin_prefetch(at, 0, 2); }

[[gnu::always_inline]] inline void fetch(Ahead ahead, int begin, int end) {
  for (int n = begin; n < end; ++n) {
    for (int i = 0; i < ahead.bytes; i += kLineBytes) fetch_line(ahead.rows[n] + i);
  }
}

// A stored type, known at compile time.
template <attn_dtype kDtype, ptrdiff_t kValueBytes>
struct Stored {
  static constexpr ptrdiff_t kBytes = kValueBytes;

  static Vec load(const char* row, ptrdiff_t i) { return load_stored<kDtype>(row + i * kBytes); }
};

template <class Visitor>
void visit_stored(attn_dtype dtype, const Visitor& visit) {
  switch (dtype) {
    case ATTN_DTYPE_BF16:
      return visit(Stored<ATTN_DTYPE_BF16, 2>());
    case ATTN_DTYPE_F16:
      return visit(Stored<ATTN_DTYPE_F16, 2>());
    case ATTN_DTYPE_E4M3:
      return visit(Stored<ATTN_DTYPE_E4M3, 1>());
    case ATTN_DTYPE_E4M3FNUZ:
      return visit(Stored<ATTN_DTYPE_E4M3FNUZ, 1>());
    default:
      return visit(Stored<ATTN_DTYPE_F32, 4>());
  }
}

template <int kValue>
struct Count {
  static constexpr int kCount = kValue;
};

// Covers begin <= i < end with calls of visit(i, Count<size>()), in the largest sizes that fit. The
// last call may pass the end by less than the smallest size.
template <int kSize, int... kSmaller, class Visitor>
void in_blocks(int begin, int end, const Visitor& visit) {
  if constexpr (sizeof...(kSmaller) == 0) {
    for (; begin < end; begin += kSize) visit(begin, Count<kSize>());
  } else {
    for (; begin + kSize <= end; begin += kSize) visit(begin, Count<kSize>());
    in_blocks<kSmaller...>(begin, end, visit);
  }
}

// Lane n is the sum of the lanes of lines[n].
inline Vec sums_of_lanes(const Vec (&lines)[kLanes]) {
  Vec sums[kLanes / 4];
  ATTN_UNROLL for (ptrdiff_t n = 0; n < kLanes / 4; ++n) sums[n] = fold_four(lines + 4 * n);
  ATTN_UNROLL for (ptrdiff_t left = kLanes / 8; left > 0; left /= 2) {
    ATTN_UNROLL for (ptrdiff_t n = 0; n < left; ++n) sums[n] =
        fold_two(sums[2 * n], sums[2 * n + 1]);
  }
  return sums[0];
}

// 2^x for x <= 0, to 2e-7. Below 2^-100 it is 0, since subnormal products are slow.
inline Vec weight_of(Vec x) {
  const Vec rounder = splat(0x1.8p23F + 127);  // Adding it leaves round(x) + 127 in the low bits.
  const Vec rounded = x + rounder;
  const Vec fraction = x - (rounded - rounder);
  Vec power = mul_add(fraction, splat(0.00132647273F), splat(0.00967151299F));  // A minimax fit.
  power = mul_add(fraction, power, splat(0.0555073358F));
  power = mul_add(fraction, power, splat(0.240222424F));
  power = mul_add(fraction, power, splat(0.693147004F));
  power = mul_add(fraction, power, splat(1));
  return if_less(x, splat(-100), splat(0), power * low_bits_as_exponent(rounded));
}

// What weights are measured from: the maximum, or 0 while a row has seen nothing.
inline Vec reference_for(Vec max) { return if_less(max, splat(-FLT_MAX), splat(0), max); }

// cap * tanh(x / cap), by a series where the exponential form would cancel.
inline Vec soft_capped(Vec x, float cap) {
  const Vec y = x * splat(1 / cap);
  const Vec y2 = y * y;
  Vec series = mul_add(y2, splat(62.0F / 2835), splat(-17.0F / 315));
  series = mul_add(y2, series, splat(2.0F / 15));
  series = mul_add(y2, series, splat(-1.0F / 3));
  series = mul_add(y2, series, splat(1));
  const Vec decay = weight_of(larger(y, splat(0) - y) * splat(-2 / 0.693147181F));
  const Vec limit = if_less(x, splat(0), splat(-cap), splat(cap));
  return if_less(y2, splat(0.08F), x * series, limit * ((splat(1) - decay) / (splat(1) + decay)));
}

}  // namespace attn::cpu::ATTN_SIMD
