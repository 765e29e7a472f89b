// RoPE on two runs of a head, which hold both values of each of their pairs.
#pragma once

#include "kernels/cache/write_format.h"
#include "kernels/common/prefetch.h"

namespace attn {

// A token's rows of the table of angles, as the caller gave them.
template <class Format>
class TokenAngles {
 public:
  static constexpr int kWidth = Format::kWidth;
  using Run = float[kWidth];

  TokenAngles() = default;

  ATTN_HD TokenAngles(const Rotary& rotary, int32_t token) : time_(rotary.positions[token]) {
    if (!has_axes(rotary)) return;
    height_ = rotary.positions[rotary.axis_stride + token];
    width_ = rotary.positions[2 * rotary.axis_stride + token];
  }

  ATTN_HD bool in_table(const Rotary& rotary) const {
    const auto inside = [&](int64_t row) { return row >= 0 && row < rotary.table_rows; };
    return inside(time_) && (!has_axes(rotary) || (inside(height_) && inside(width_)));
  }

  // Finds the angles of kWidth pairs, from `pair` on. A thread that takes several heads usually has
  // the same pairs in each.
  ATTN_HD void aim_at(const Rotary& rotary, int32_t pair) {
    if (pair == pair_) return;
    pair_ = pair;
    if (has_axes(rotary)) prefetch(rotary, height_, pair), prefetch(rotary, width_, pair);
    load(rotary, time_, pair, cos_, sin_);
    if (!has_axes(rotary)) return;
    load_axis(rotary, 1, height_, pair, cos_, sin_);
    load_axis(rotary, 2, width_, pair, cos_, sin_);
  }

  ATTN_HD void turn(const Rotary& rotary, Run& low, Run& high) const {
    const auto value = [&](int n) -> float& { return n < kWidth ? low[n] : high[n - kWidth]; };
    if (rotary.pairing == ATTN_ROTARY_HALVES) {
      for (int n = 0; n < kWidth; ++n) turn_pair(low[n], high[n], cos_[n], sin_[n]);
    } else {
      for (int n = 0; n < kWidth; ++n) turn_pair(value(2 * n), value(2 * n + 1), cos_[n], sin_[n]);
    }
  }

 private:
  ATTN_HD static bool has_axes(const Rotary& rotary) { return Format::kAxes && rotary.axes > 1; }

  ATTN_HD static void prefetch(const Rotary& rotary, int64_t row, int32_t pair) {
    const int64_t bytes = dtype_bytes(rotary.cos_sin_dtype);
    const char* cos = static_cast<const char*>(rotary.cos_sin) + (row * rotary.dim + pair) * bytes;
    prefetch_line(cos);
    prefetch_line(cos + (rotary.dim >> 1) * bytes);
  }

  ATTN_HD static void load(const Rotary& rotary, int64_t row, int32_t pair, Run& cos, Run& sin) {
    Format::with_table_dtype(rotary.cos_sin_dtype, [&](attn_dtype dtype) {
      const char* angles =
          static_cast<const char*>(rotary.cos_sin) + row * rotary.dim * dtype_bytes(dtype);
      load_values(angles, dtype, pair, cos);
      load_values(angles, dtype, (rotary.dim >> 1) + pair, sin);
    });
  }

  // Replaces the angles of those pairs that follow `axis`, which is 1 or 2.
  ATTN_HD static void load_axis(const Rotary& rotary, int axis, int64_t row, int32_t pair, Run& cos,
                                Run& sin) {
    Run axis_cos;
    Run axis_sin;
    load(rotary, row, pair, axis_cos, axis_sin);
    const int32_t count = rotary.sections[axis];
    const int32_t first = rotary.sections[0] + (axis == 2 ? rotary.sections[1] : 0);
    for (int n = 0; n < kWidth; ++n) {
      const int32_t i = pair + n;
      const bool follows = rotary.interleaved_axes ? i % 3 == axis && i < 3 * count
                                                   : i >= first && i < first + count;
      cos[n] = follows ? axis_cos[n] : cos[n];
      sin[n] = follows ? axis_sin[n] : sin[n];
    }
  }

  ATTN_HD static void turn_pair(float& x, float& y, float cos, float sin) {
    const float turned_x = x * cos - y * sin;
    y = y * cos + x * sin;
    x = turned_x;
  }

  int64_t time_ = 0;  // The only axis, without M-RoPE.
  int64_t height_ = 0;
  int64_t width_ = 0;
  int32_t pair_ = -1;
  Run cos_ = {};
  Run sin_ = {};
};

}  // namespace attn
