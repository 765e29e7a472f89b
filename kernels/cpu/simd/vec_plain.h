// What vec_highway.h offers, in the compiler's own vectors: for any CPU, and with no Highway.
#pragma once

#include "kernels/common/convert.h"

namespace attn::cpu::ATTN_SIMD {

using Vec = float __attribute__((vector_size(16)));
using Words = uint32_t __attribute__((vector_size(16)));

constexpr int kLanes = 4;
constexpr int kRegisters = 16;

inline Vec splat(float x) { return Vec{x, x, x, x}; }
inline Vec load(const float* from) { return load_as<Vec>(from); }
inline void store(float* to, Vec x) { store_as(to, x); }
inline Vec mul_add(Vec a, Vec b, Vec c) { return a * b + c; }
inline Vec larger(Vec a, Vec b) { return a < b ? b : a; }
inline float first_lane(Vec x) { return x[0]; }
inline float largest_lane(Vec x) { return greater(greater(x[0], x[1]), greater(x[2], x[3])); }
inline float sum_of_lanes(Vec x) { return (x[0] + x[1]) + (x[2] + x[3]); }

inline Vec if_less(Vec a, Vec b, Vec yes, Vec no) { return a < b ? yes : no; }

inline Vec even_lanes(Vec low, Vec high) { return Vec{low[0], low[2], high[0], high[2]}; }
inline Vec odd_lanes(Vec low, Vec high) { return Vec{low[1], low[3], high[1], high[3]}; }

inline Vec fold_two(Vec low, Vec high) { return even_lanes(low, high) + odd_lanes(low, high); }
inline Vec fold_four(const Vec* four) {
  return fold_two(fold_two(four[0], four[1]), fold_two(four[2], four[3]));
}

inline Vec low_bits_as_exponent(Vec x) {
  return __builtin_bit_cast(Vec, __builtin_bit_cast(Words, x) << 23);
}

template <attn_dtype kDtype>
Vec load_stored(const char* from) {
  return __builtin_bit_cast(Vec, load4(from, kDtype, 0));
}

}  // namespace attn::cpu::ATTN_SIMD
