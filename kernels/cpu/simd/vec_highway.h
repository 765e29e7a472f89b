// Vectors of floats in the instruction set that this file is compiled for.
#pragma once

#include "attn/attn.h"

#include <hwy/highway.h>

static_assert((HWY_STATIC_TARGET & (ATTN_SIMD_TARGETS)) != 0,
              "the compiler flags do not give Highway the intended instruction set");

namespace attn::cpu::ATTN_SIMD {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using Vec = hn::Vec<Floats>;

constexpr int kLanes = hn::MaxLanes(Floats());
constexpr int kRegisters = HWY_TARGET == HWY_AVX2 ? 16 : 32;

inline Vec splat(float x) { return hn::Set(Floats(), x); }
inline Vec load(const float* from) { return hn::LoadU(Floats(), from); }
inline void store(float* to, Vec x) { hn::StoreU(x, Floats(), to); }
inline Vec mul_add(Vec a, Vec b, Vec c) { return hn::MulAdd(a, b, c); }
inline Vec larger(Vec a, Vec b) { return hn::Max(a, b); }
inline float first_lane(Vec x) { return hn::GetLane(x); }
inline float largest_lane(Vec x) { return first_lane(hn::MaxOfLanes(Floats(), x)); }
inline float sum_of_lanes(Vec x) { return first_lane(hn::SumOfLanes(Floats(), x)); }

inline Vec if_less(Vec a, Vec b, Vec yes, Vec no) { return hn::IfThenElse(hn::Lt(a, b), yes, no); }

// Every other lane of `low`, then of `high`.
inline Vec even_lanes(Vec low, Vec high) { return hn::ConcatEven(Floats(), high, low); }
inline Vec odd_lanes(Vec low, Vec high) { return hn::ConcatOdd(Floats(), high, low); }

// The steps of sums_of_lanes: four vectors become one, and then two of those do, until one is left.
#if HWY_TARGET == HWY_AVX2
// Shuffles between the halves of a vector are slow, so only the last step has them.
inline Vec fold_two(Vec low, Vec high) {
  return hn::ConcatLowerLower(Floats(), high, low) + hn::ConcatUpperUpper(Floats(), high, low);
}
inline Vec fold_four(const Vec* four) {
  const auto fold = [](Vec a, Vec b) {
    return hn::InterleaveLower(Floats(), a, b) + hn::InterleaveUpper(Floats(), a, b);
  };
  return fold(fold(four[0], four[2]), fold(four[1], four[3]));
}
#else
inline Vec fold_two(Vec low, Vec high) { return even_lanes(low, high) + odd_lanes(low, high); }
inline Vec fold_four(const Vec* four) {
  return fold_two(fold_two(four[0], four[1]), fold_two(four[2], four[3]));
}
#endif

// Moves the low bits of each float into its exponent.
inline Vec low_bits_as_exponent(Vec x) {
  return hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(Words(), x)));
}

template <class Code>
hn::Vec<hn::Rebind<Code, Floats>> load_codes(const char* from) {
  const hn::Rebind<Code, Floats> codes;
  return hn::BitCast(codes, hn::LoadU(hn::Repartition<uint8_t, decltype(codes)>(),
                                      reinterpret_cast<const uint8_t*>(from)));
}

// FP8 codes with their fields moved into those of an fp16, whose exponent bias is 15.
inline Vec load_fp8_as_f16(const char* from) {
  const hn::Rebind<int16_t, Floats> shorts;
  const auto shifted = hn::ShiftLeft<7>(hn::PromoteTo(shorts, load_codes<int8_t>(from)));
  const auto fields = hn::AndNot(hn::Set(shorts, 0x4000), shifted);  // Drops the sign's copy.
  return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), fields));
}

// kLanes stored values.
template <attn_dtype kDtype>
Vec load_stored(const char* from) {
  if constexpr (kDtype == ATTN_DTYPE_BF16) {
    return hn::PromoteTo(Floats(), load_codes<hwy::bfloat16_t>(from));
  } else if constexpr (kDtype == ATTN_DTYPE_F16) {
    return hn::PromoteTo(Floats(), load_codes<hwy::float16_t>(from));
  } else if constexpr (kDtype == ATTN_DTYPE_E4M3) {
    const Vec x = load_fp8_as_f16(from) * splat(1 << (15 - 7));
    return hn::IfThenElse(hn::Gt(hn::Abs(x), splat(448)), hn::NaN(Floats()), x);
  } else if constexpr (kDtype == ATTN_DTYPE_E4M3FNUZ) {
    const Vec x = load_fp8_as_f16(from) * splat(1 << (15 - 8));
    const auto negative_zero = hn::Eq(hn::BitCast(Words(), x), hn::SignBit(Words()));
    return hn::IfThenElse(hn::RebindMask(Floats(), negative_zero), hn::NaN(Floats()), x);
  } else {
    return load_codes<float>(from);
  }
}

}  // namespace attn::cpu::ATTN_SIMD
