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

}  // namespace detail

// Stores the first `width` columns of half h, times `factor`. All lanes call it, with one `dtype`.
template <int kValues>
ATTN_DEVICE void store_half(char* row, attn_dtype dtype, const float (&o)[kValues], int h,
                            float factor, int width) {
  if (dtype == ATTN_DTYPE_BF16) {
    detail::store_narrow<ATTN_DTYPE_BF16>(row, o, h, factor, width);
  } else if (dtype == ATTN_DTYPE_F16) {
    detail::store_narrow<ATTN_DTYPE_F16>(row, o, h, factor, width);
  } else if (dtype == ATTN_DTYPE_E4M3) {
    detail::store_narrow<ATTN_DTYPE_E4M3>(row, o, h, factor, width);
  } else {
    auto* pairs = reinterpret_cast<float2*>(row) + lane_id() % 4;
#pragma unroll
    for (int j = 0; j < kValues / 4; ++j) {
      if (8 * j < width) pairs[4 * j] = {o[4 * j + 2 * h] * factor, o[4 * j + 2 * h + 1] * factor};
    }
  }
}

// Ends the 16 rows of a warp from the item's row `first` on, and stores their columns from
// `column`.
template <int kValues>
ATTN_DEVICE void store_rows(const RunParams& p, const Item& item, int kv_head, int first,
                            int column, const float (&o)[kValues], const RowTotal (&totals)[2]) {
  const bool partial = item.partial >= 0;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = first + lane_id() / 4 + 8 * h;
    const bool exists = row < item.row_count;
    const int q_head = query_row(p.problem, 0, kv_head, item.row_begin + row).head;
    const RowEnd end = end_row(totals[h].base2, totals[h].sum,
                               partial ? -INFINITY : sink_log2(p.out.sinks, q_head));
    const float factor =
        __fdividef(end.factor * p.kv.v_scale[kv_head], partial ? 1.0F : p.out.scale[q_head]);
    const RowTarget target(p, item, kv_head, row);
    store_half(target.values + column * dtype_bytes(target.dtype), target.dtype, o, h, factor,
               exists ? p.problem.dim_v - column : 0);
    if (exists && column == 0 && lane_id() % 4 == 0) target.store_lse(end.lse2);
  }
}

}  // namespace attn::sm90
