// Runs of bf16, fp16 or fp32 values. Loading is apart from widening, so that a GPU thread can start
// many loads before it waits for the first.
#pragma once

#include "kernels/common/convert.h"

namespace attn {

ATTN_HD constexpr int float_bytes(attn_dtype dtype) { return dtype == ATTN_DTYPE_F32 ? 4 : 2; }

// Zeros, until it is loaded. A GPU needs the address aligned to the run's size or to 16 bytes.
template <int kCount>
class Stored {
 public:
  ATTN_HD void load(const char* from, attn_dtype dtype) {
    if constexpr (kCount == 1) {
      load_first(from, dtype);
    } else if (dtype == ATTN_DTYPE_F32) {
      load_words<kCount>(from);
    } else {
      load_words<kCount / 2>(from);
    }
  }

  // Only the first value.
  ATTN_HD void load_first(const char* from, attn_dtype dtype) {
    words_[0] = dtype == ATTN_DTYPE_F32 ? load_as<uint32_t>(from) : load_as<uint16_t>(from);
  }

  ATTN_HD void widen(attn_dtype dtype, float (&values)[kCount]) const {
    if (dtype == ATTN_DTYPE_F32) {
      for (int n = 0; n < kCount; ++n) values[n] = float_from_bits(words_[n]);
    } else if (dtype == ATTN_DTYPE_BF16) {
      for (int n = 0; n < kCount; ++n) values[n] = bf16_to_float(half(n));
    } else {
      for (int n = 0; n < kCount; ++n) values[n] = f16_to_float(half(n));
    }
  }

  ATTN_HD float first(attn_dtype dtype) const {
    float values[kCount];
    widen(dtype, values);
    return values[0];
  }

 private:
  template <int kWords>
  ATTN_HD void load_words(const char* from) {
    constexpr int kStep = lesser(kWords, 4);
    for (int i = 0; i < kWords; i += kStep) {
      const auto piece = load_as<Packed<uint32_t, kStep>>(from + i * sizeof(uint32_t));
      for (int n = 0; n < kStep; ++n) words_[i + n] = piece.part[n];
    }
  }

  ATTN_HD uint16_t half(int n) const { return static_cast<uint16_t>(words_[n / 2] >> n % 2 * 16); }

  uint32_t words_[kCount] = {};
};

ATTN_HD float load_float(const char* from, attn_dtype dtype) {
  Stored<1> stored;
  stored.load(from, dtype);
  return stored.first(dtype);
}

// store_values, without its code for FP8.
template <int kCount>
ATTN_HD void store_floats(char* to, attn_dtype dtype, const float (&values)[kCount]) {
  if (dtype == ATTN_DTYPE_F32) {
    store_values(to, ATTN_DTYPE_F32, 0, values);
  } else if (dtype == ATTN_DTYPE_BF16) {
    store_values(to, ATTN_DTYPE_BF16, 0, values);
  } else {
    store_values(to, ATTN_DTYPE_F16, 0, values);
  }
}

ATTN_HD void store_float(char* to, attn_dtype dtype, float value) {
  const float values[1] = {value};
  store_floats(to, dtype, values);
}

}  // namespace attn
