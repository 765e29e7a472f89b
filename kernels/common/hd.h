// What host+device code needs from the compiler, and the integer arithmetic it shares.
#pragma once

#include <cstdint>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define ATTN_HD __host__ __device__ __forceinline__
#define ATTN_DEVICE __device__ __forceinline__
#else
#define ATTN_HD inline
#endif

// Lets a kernel take its parameter's address without copying it to local memory.
#if defined(__CUDACC__) && !defined(__HIPCC__)
#define ATTN_GRID_CONSTANT __grid_constant__
#else
#define ATTN_GRID_CONSTANT
#endif

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define ATTN_ON_DEVICE 1
#define ATTN_ROLLED _Pragma("unroll 1")
#define ATTN_UNROLLED _Pragma("unroll")
#define ATTN_UNROLL_8 _Pragma("unroll 8")
#else
#define ATTN_ON_DEVICE 0
#define ATTN_ROLLED
#define ATTN_UNROLLED
#define ATTN_UNROLL_8
#endif

namespace attn {

template <class T>
ATTN_HD constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
ATTN_HD constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
ATTN_HD constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T>
ATTN_HD constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
ATTN_HD constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

// a / b, to within two ulps, for b below 2^126.
ATTN_HD float rough_ratio(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdividef(a, b);
#else
  return a / b;
#endif
}

// 1 / sqrt(x), to within two ulps.
ATTN_HD float inverse_root(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1 / __builtin_sqrtf(x);
#endif
}

// a / b, for 0 <= a < 2^48 and b > 0. A GPU's integer division has branches, and this has none, so
// that several can overlap.
template <class T>
ATTN_HD T divided(T a, T b) {
#ifdef __CUDA_ARCH__
  const auto divisor = static_cast<double>(b);
  double inverse;
  asm("rcp.approx.ftz.f64 %0, %1;" : "=d"(inverse) : "d"(divisor));
  // It starts with 20 good bits, and this step triples them.
  const double error = fma(-divisor, inverse, 1.0);
  inverse = fma(inverse, fma(error, error, error), inverse);
  return static_cast<T>((static_cast<double>(a) + 0.5) * inverse);
#else
  return a / b;
#endif
}

// Makes the compiler work `value` out before this point, and not where it is first used.
template <class T>
ATTN_HD void settle([[maybe_unused]] T& value) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
}

// Divides numbers in [0, 2^31) by a run-time constant with one multiply and one shift.
struct Divisor {
  int32_t value = 1;
  uint32_t multiplier = 1U << 31;
  uint32_t shift = 31;

  Divisor() = default;
  ATTN_HD explicit Divisor(int32_t divisor) : value(divisor) {
    while ((int64_t{1} << (shift - 31)) < divisor) ++shift;
    multiplier = static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift, divisor));
  }

  ATTN_HD int32_t quotient(int32_t n) const {
    return static_cast<int32_t>((uint64_t{static_cast<uint32_t>(n)} * multiplier) >> shift);
  }
  ATTN_HD int32_t ceiling(int32_t n) const { return quotient(n + value - 1); }
  ATTN_HD int32_t remainder(int32_t n) const { return n - quotient(n) * value; }
};

// The integers begin <= i < end.
struct Range {
  int32_t begin = 0;
  int32_t end = 0;

  ATTN_HD int32_t size() const { return end - begin; }
  ATTN_HD bool empty() const { return end <= begin; }
  ATTN_HD bool contains(int32_t i) const { return begin <= i && i < end; }
};

// An empty result has size 0.
ATTN_HD Range intersection(Range a, Range b) {
  const int32_t begin = greater(a.begin, b.begin);
  return {begin, greater(begin, lesser(a.end, b.end))};
}

// The smallest range that holds both.
ATTN_HD Range hull(Range a, Range b) {
  if (a.empty()) return b;
  if (b.empty()) return a;
  return {lesser(a.begin, b.begin), greater(a.end, b.end)};
}

}  // namespace attn
