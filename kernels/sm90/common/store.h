// Stores a warp's accumulator rows straight from registers.
#pragma once

#include "kernels/sm90/common/rows.h"
#include "kernels/sm90/common/softmax.h"

namespace attn::sm90 {
namespace detail {

// Among the four lanes of a row, word i of lane t becomes word t of lane i.
ATTN_DEVICE void transpose_quad(uint32_t (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = (lane_id() & bit) != 0;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      uint32_t& low = words[bit == 1 ? 2 * n : n];
      uint32_t& high = words[(bit == 1 ? 2 * n : n) + bit];
      const uint32_t other = from_lane_xor(upper ? low : high, bit);
      low = upper ? other : low;
      high = upper ? high : other;
    }
  }
}

// Each lane ends with eight neighbouring values, so that a row's lanes write whole sectors.
template <attn_dtype kType, int kValues>
ATTN_DEVICE void store_narrow(char* row, const float (&o)[kValues], int h, float factor,
                              int width) {
#pragma unroll
  for (int first = 0; first < kValues / 4; first += 4) {
    uint32_t words[4];
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const float* pair = o + 4 * (first + n) + 2 * h;
      words[n] = pack<kType>(pair[0] * factor, pair[1] * factor);
    }
    transpose_quad(words);
    const int column = 8 * (first + lane_id() % 4);
    if (column >= width) continue;
    if constexpr (is_fp8(kType)) {
      store_as(row + column, uint2{words[0] | words[1] << 16, words[2] | words[3] << 16});
    } else {
      store_as(row + 2 * column, uint4{words[0], words[1], words[2], words[3]});
    }
  }
}

template <int kValues>
ATTN_DEVICE void store_floats(char* row, const float (&o)[kValues], int h, float factor,
                              int width) {
  auto* pairs = reinterpret_cast<float2*>(row) + lane_id() % 4;
#pragma unroll
  for (int j = 0; j < kValues / 4; ++j) {
    if (8 * j < width) pairs[4 * j] = {o[4 * j + 2 * h] * factor, o[4 * j + 2 * h + 1] * factor};
  }
}

}  // namespace detail

// The thread's two rows of an accumulator, ended and ready to be stored.
class RowPair {
 public:
  // The warp has the item's 16 rows from `first` on, and their columns from `column` on.
  ATTN_DEVICE RowPair(const RunParams& p, const Item& item, int kv_head, int first, int column,
                      const RowTotal (&totals)[2]) {
    // Four lanes share two rows, so each ends only one.
    const bool lower = lane_id() % 2 == 1;
    const int row = first + lane_id() / 4 + (lower ? 8 : 0);
    RowTarget target;
    float sink2 = -INFINITY;
    float scale = p.kv.v_scale[kv_head];
    if (item.partial >= 0) {
      target = partial_target(p, item, kv_head, row);
    } else {
      const QueryRow query = query_row(p.problem, item.q_begin, kv_head, item.row_begin + row);
      target = output_target(p, query);
      sink2 = sink_log2(p.out.sinks, query.head);
      scale = __fdividef(scale, p.out.scale[query.head]);
    }
    const RowEnd end = end_row(lower ? totals[1].base2 : totals[0].base2,
                               lower ? totals[1].sum : totals[0].sum, sink2);
    if (row < item.row_count && column == 0 && lane_id() % 4 < 2) target.store_lse(end.lse2);
    dtype_ = target.dtype;
    char* const values = target.values + column * dtype_bytes(dtype_);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int lane = (lane_id() & ~1) + h;
      values_[h] = from_lane(values, lane);
      factors_[h] = from_lane(end.factor * scale, lane);
      widths_[h] = first + lane_id() / 4 + 8 * h < item.row_count ? p.problem.dim_v - column : 0;
    }
  }

  template <int kValues>
  ATTN_DEVICE void store(const float (&o)[kValues]) const {
    if (dtype_ == ATTN_DTYPE_BF16) {
      store_in<ATTN_DTYPE_BF16>(o);
    } else if (dtype_ == ATTN_DTYPE_F16) {
      store_in<ATTN_DTYPE_F16>(o);
    } else if (dtype_ == ATTN_DTYPE_E4M3) {
      store_in<ATTN_DTYPE_E4M3>(o);
    } else {
      store_in<ATTN_DTYPE_F32>(o);
    }
  }

 private:
  template <attn_dtype kType, int kValues>
  ATTN_DEVICE void store_in(const float (&o)[kValues]) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if constexpr (kType == ATTN_DTYPE_F32) {
        detail::store_floats(values_[h], o, h, factors_[h], widths_[h]);
      } else {
        detail::store_narrow<kType>(values_[h], o, h, factors_[h], widths_[h]);
      }
    }
  }

  attn_dtype dtype_;
  char* values_[2];
  float factors_[2];
  int widths_[2];
};

}  // namespace attn::sm90
