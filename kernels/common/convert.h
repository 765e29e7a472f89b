// Converts between float and the stored types. Narrowing rounds to nearest even and keeps NaN. FP8
// saturates, and the 16-bit types overflow to infinity.
#pragma once

#include "kernels/common/problem.h"

#include <cmath>
#include <cstring>

namespace attn {

struct alignas(16) Float4 {
  float x, y, z, w;
};

// kCount values that a GPU moves in one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Packed {
  T part[kCount];
};

// A GPU needs `address` aligned for T. The host does not.
template <class T>
ATTN_HD T load_as(const void* address) {
#if ATTN_ON_DEVICE
  return *static_cast<const T*>(address);
#else
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
#endif
}

template <class T>
ATTN_HD void store_as(void* address, T value) {
#if ATTN_ON_DEVICE
  *static_cast<T*>(address) = value;
#else
  std::memcpy(address, &value, sizeof value);
#endif
}

ATTN_HD uint32_t bits_of(float x) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(x);
#else
  return __builtin_bit_cast(uint32_t, x);
#endif
}

ATTN_HD float float_from_bits(uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return __builtin_bit_cast(float, bits);
#endif
}

namespace detail {

ATTN_HD bool is_nan(float x) { return (bits_of(x) & 0x7FFFFFFFU) > 0x7F800000U; }

// Drops the low `count` bits, rounding to nearest even.
ATTN_HD uint32_t round_off(uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1U)) >> count;
}

// The finite magnitudes of a small float type, for devices that have no instruction for it.
template <int kMantissa, int kBias>
struct Magnitude {
  static constexpr uint32_t kRebias = (127U - kBias) << 23;
  // The bits of the float whose last place is worth the type's smallest subnormal.
  static constexpr uint32_t kSubnormalGrid = kRebias + ((24U - kMantissa) << 23);

  ATTN_HD static uint32_t encode(float x) {
    if (bits_of(x) >= kRebias + (1U << 23)) return round_off(bits_of(x) - kRebias, 23 - kMantissa);
    return bits_of(x + float_from_bits(kSubnormalGrid)) - kSubnormalGrid;
  }

  ATTN_HD static float decode(uint32_t code, bool negative) {
    const float x = code >> kMantissa != 0
                        ? float_from_bits((code << (23 - kMantissa)) + kRebias)
                        : float_from_bits(kSubnormalGrid + code) - float_from_bits(kSubnormalGrid);
    return float_from_bits(bits_of(x) | static_cast<uint32_t>(negative) << 31);
  }
};

}  // namespace detail

// ---- One value ----

ATTN_HD float bf16_to_float(uint16_t code) { return float_from_bits(uint32_t{code} << 16); }

ATTN_HD uint16_t float_to_bf16(float x) {
#ifdef __CUDA_ARCH__
  uint16_t code;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(code) : "f"(x));
  return code;
#else
  return static_cast<uint16_t>(detail::is_nan(x) ? 0x7FFFU : detail::round_off(bits_of(x), 16));
#endif
}

ATTN_HD float f16_to_float(uint16_t code) {
#ifdef __CUDA_ARCH__
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(code));
  return x;
#elif ATTN_ON_DEVICE
  return static_cast<float>(__builtin_bit_cast(_Float16, code));
#else
  const uint32_t magnitude = code & 0x7FFFU;
  if (magnitude < 0x7C00U) return detail::Magnitude<10, 15>::decode(magnitude, code != magnitude);
  return float_from_bits((code & 0x8000U) << 16 | 0x7F800000U | magnitude << 13);
#endif
}

ATTN_HD uint16_t float_to_f16(float x) {
#ifdef __CUDA_ARCH__
  uint16_t code;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(x));
  return code;
#elif ATTN_ON_DEVICE
  return __builtin_bit_cast(uint16_t, static_cast<_Float16>(x));
#else
  if (detail::is_nan(x)) return 0x7FFF;
  const uint32_t magnitude = lesser(detail::Magnitude<10, 15>::encode(fabsf(x)), 0x7C00U);
  return static_cast<uint16_t>(bits_of(x) >> 31 << 15 | magnitude);
#endif
}

ATTN_HD float e4m3_to_float(uint8_t code) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(uint16_t{code}));
  return f16_to_float(static_cast<uint16_t>(halves));
#else
  const uint32_t magnitude = code & 0x7FU;
  return magnitude == 0x7FU ? NAN : detail::Magnitude<3, 7>::decode(magnitude, code != magnitude);
#endif
}

ATTN_HD uint8_t float_to_e4m3(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(codes) : "f"(x));
  return static_cast<uint8_t>(codes);
#else
  if (detail::is_nan(x)) return 0x7F;
  const uint32_t magnitude = lesser(detail::Magnitude<3, 7>::encode(fabsf(x)), 0x7EU);
  return static_cast<uint8_t>(bits_of(x) >> 31 << 7 | magnitude);
#endif
}

// In e4m3fnuz the code of negative zero means NaN.
ATTN_HD float e4m3fnuz_to_float(uint8_t code) {
#ifdef __gfx942__
  return __builtin_amdgcn_cvt_f32_fp8(code, 0);
#else
  return code == 0x80 ? NAN : detail::Magnitude<3, 8>::decode(code & 0x7FU, code > 0x80);
#endif
}

ATTN_HD uint8_t float_to_e4m3fnuz(float x) {
  if (detail::is_nan(x)) return 0x80;
#ifdef __gfx942__
  const float bounded = __builtin_amdgcn_fmed3f(x, -240.0F, 240.0F);
  return static_cast<uint8_t>(__builtin_amdgcn_cvt_pk_fp8_f32(bounded, bounded, 0, false));
#else
  const uint32_t magnitude = lesser(detail::Magnitude<3, 8>::encode(fabsf(x)), 0x7FU);
  return static_cast<uint8_t>(magnitude == 0 ? 0 : bits_of(x) >> 31 << 7 | magnitude);
#endif
}

// ---- Runs of values, in a type that is known at run time ----

namespace detail {

// A run of kCount values takes one access, or several of 16 bytes.
template <class Code, int kCount>
constexpr int kPerAccess = sizeof(Code) * kCount < 16 ? kCount : 16 / sizeof(Code);

ATTN_HD float unchanged(float x) { return x; }

template <class Code, float (*kWiden)(Code), int kCount>
ATTN_HD void load_codes(const void* row, int i, float (&values)[kCount]) {
  constexpr int kStep = kPerAccess<Code, kCount>;
  for (int first = 0; first < kCount; first += kStep) {
    const auto codes = load_as<Packed<Code, kStep>>(static_cast<const Code*>(row) + i + first);
    for (int n = 0; n < kStep; ++n) values[first + n] = kWiden(codes.part[n]);
  }
}

template <class Code, Code (*kNarrow)(float), int kCount>
ATTN_HD void store_codes(void* row, int i, const float (&values)[kCount]) {
  constexpr int kStep = kPerAccess<Code, kCount>;
  for (int first = 0; first < kCount; first += kStep) {
    Packed<Code, kStep> codes;
    for (int n = 0; n < kStep; ++n) codes.part[n] = kNarrow(values[first + n]);
    store_as(static_cast<Code*>(row) + i + first, codes);
  }
}

}  // namespace detail

// Values i to i + kCount of `row`. kCount is a power of two; on a GPU it divides i, and `row` is
// aligned to the run's size or to 16 bytes.
template <int kCount>
ATTN_HD void load_values(const void* row, attn_dtype dtype, int i, float (&values)[kCount]) {
  if (dtype == ATTN_DTYPE_BF16) {
    detail::load_codes<uint16_t, bf16_to_float>(row, i, values);
  } else if (dtype == ATTN_DTYPE_F16) {
    detail::load_codes<uint16_t, f16_to_float>(row, i, values);
  } else if (dtype == ATTN_DTYPE_E4M3) {
    detail::load_codes<uint8_t, e4m3_to_float>(row, i, values);
  } else if (dtype == ATTN_DTYPE_E4M3FNUZ) {
    detail::load_codes<uint8_t, e4m3fnuz_to_float>(row, i, values);
  } else {
    detail::load_codes<float, detail::unchanged>(row, i, values);
  }
}

template <int kCount>
ATTN_HD void store_values(void* row, attn_dtype dtype, int i, const float (&values)[kCount]) {
  if (dtype == ATTN_DTYPE_BF16) {
    detail::store_codes<uint16_t, float_to_bf16>(row, i, values);
  } else if (dtype == ATTN_DTYPE_F16) {
    detail::store_codes<uint16_t, float_to_f16>(row, i, values);
  } else if (dtype == ATTN_DTYPE_E4M3) {
    detail::store_codes<uint8_t, float_to_e4m3>(row, i, values);
  } else if (dtype == ATTN_DTYPE_E4M3FNUZ) {
    detail::store_codes<uint8_t, float_to_e4m3fnuz>(row, i, values);
  } else {
    detail::store_codes<float, detail::unchanged>(row, i, values);
  }
}

ATTN_HD float load_value(const void* row, attn_dtype dtype, int i) {
  float values[1];
  load_values(row, dtype, i, values);
  return values[0];
}

ATTN_HD void store_value(void* row, attn_dtype dtype, int i, float value) {
  const float values[1] = {value};
  store_values(row, dtype, i, values);
}

// Values i to i + 4.
ATTN_HD Float4 load4(const void* row, attn_dtype dtype, int i) {
  float values[4];
  load_values(row, dtype, i, values);
  return {values[0], values[1], values[2], values[3]};
}

ATTN_HD void store4(void* row, attn_dtype dtype, int i, Float4 value) {
  const float values[4] = {value.x, value.y, value.z, value.w};
  store_values(row, dtype, i, values);
}

}  // namespace attn
