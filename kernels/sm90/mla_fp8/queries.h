// Converts the queries in shared memory to fp16, in place.
//
// A lane holds four neighbouring values of each 16 of a key, where a product expects two pairs
// that lie eight apart. So the pairs of a query are put in that order too: the even ones first.
#pragma once

#include "kernels/sm90/common/narrow.h"

namespace attn::sm90::mla_fp8 {

// The eight lanes that have copied a row call it. Returns what it has multiplied the row by.
template <class QueryTile>
ATTN_DEVICE float convert_query(QueryTile& tile, int row, attn_dtype dtype) {
  const int own = lane_id() % 8;
  const auto at = [&](int panel, int chunk) {
    return tile.bytes + QueryTile::offset(row, chunk) + panel * QueryTile::kPanelBytes;
  };
  uint4 values[QueryTile::kPanels];
  float gain = 1;
  if (is_fp8(dtype)) {
#pragma unroll
    for (int n = 0; n < QueryTile::kPanels; ++n)
      values[n] = widen(load_as<uint2>(at(n / 2, n % 2 * 4 + own / 2) + own % 2 * 8));
  } else {
#pragma unroll
    for (int n = 0; n < QueryTile::kPanels; ++n) values[n] = load_as<uint4>(at(n, own));
  }
  if (dtype == ATTN_DTYPE_BF16) {
    uint32_t tops = 0;
#pragma unroll
    for (const uint4 eight : values) tops = with_tops(tops, eight);
    gain = fp16_gain<8>(tops);
#pragma unroll
    for (uint4& eight : values) eight = as_fp16(eight, ATTN_DTYPE_BF16, gain);
  }
  __syncwarp();  // All have read what they overwrite.
#pragma unroll
  for (int n = 0; n < QueryTile::kPanels; ++n) {
    store_as(at(n, own & ~1) + own % 2 * 8, uint2{values[n].x, values[n].z});
    store_as(at(n, own | 1) + own % 2 * 8, uint2{values[n].y, values[n].w});
  }
  return gain;
}

}  // namespace attn::sm90::mla_fp8
