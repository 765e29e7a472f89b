// A tile's or a panel's worth of rows as floats, on their way between stored types and panels.
#pragma once

#include "kernels/common/packed_row.h"
#include "kernels/cpu/scratch.h"
#include "kernels/cpu/simd/tile_math.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace attn::cpu {

static_assert(kMaxPanelRows <= kTileKeys);

using RowList = std::array<const char*, kTileKeys + kMaxLanes>;

inline int32_t padded(int32_t dim) { return round_up(dim, kMaxLanes); }

class FloatRows {
 public:
  FloatRows(const TileMath& math, int32_t dim, Scratch& scratch)
      : math_(math),
        dim_(dim),
        stride_(padded(dim) + kMaxLanes),
        data_(scratch.take<float>(int64_t{kTileKeys} * stride_)) {}

  // Fills the columns from `first` on. Parts of a row must come in order.
  void read(const TileRows& from, int32_t first) {
    math_.widen(from, data_ + first, stride_);
    if (dim_ == padded(dim_)) return;
    for (int32_t n = 0; n < from.count; ++n) std::fill(row(n) + dim_, row(n) + padded(dim_), 0.0F);
  }

  void unpack(int32_t n, const PackedRow& from) {
    constexpr int kRun = 16;
    for (int32_t i = 0; i < dim_; i += kRun) {
      float values[kRun];
      from.load(i, values);
      std::ranges::copy(values, row(n) + i);
    }
  }

  void write(int32_t n, void* to, attn_dtype dtype) const {
    if (dtype == ATTN_DTYPE_F32) {
      std::memcpy(to, row(n), dim_ * sizeof(float));
      return;
    }
    int32_t i = 0;
    for (; i + 4 <= dim_; i += 4) store4(to, dtype, i, load_as<Float4>(row(n) + i));
    for (; i < dim_; ++i) store_value(to, dtype, i, row(n)[i]);
  }

  void scale(int32_t n, float factor) {
    std::for_each_n(row(n), dim_, [factor](float& value) { value *= factor; });
  }

  void clear(int32_t n) { std::fill_n(row(n), dim_, 0.0F); }

  TileRows tile(int32_t count) {
    for (int32_t n = 0; n < std::ssize(list_); ++n) {
      list_[n] = reinterpret_cast<const char*>(row(lesser(n, count - 1)));
    }
    return {list_.data(), count, padded(dim_), ATTN_DTYPE_F32};
  }

  void to_panel(const Form& form, int32_t rows, float* matrix) {
    const int32_t width = padded(dim_);
    if (form.rows_in_lanes) {
      std::fill(row(rows), row(padded(rows)), 0.0F);
      return math_.transpose(data_, stride_, rows, width, matrix, form.panel_rows);
    }
    for (int32_t n = 0; n < rows; ++n) std::copy_n(row(n), width, matrix + int64_t{n} * width);
  }

  void from_panel(const Form& form, int32_t rows, const float* matrix) {
    const int32_t width = padded(dim_);
    if (form.rows_in_lanes) {
      return math_.transpose(matrix, form.panel_rows, width, rows, data_, stride_);
    }
    for (int32_t n = 0; n < rows; ++n) std::copy_n(matrix + int64_t{n} * width, width, row(n));
  }

 private:
  float* row(int32_t n) const { return data_ + int64_t{n} * stride_; }

  const TileMath& math_;
  int32_t dim_;
  int32_t stride_;  // Has room for what widen writes past a row, and is no large power of two.
  float* data_;
  RowList list_;
};

}  // namespace attn::cpu
