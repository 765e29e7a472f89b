// Describes Q, K and V to the TMA unit.
//
// The coordinates of Q are (value, head, token), and of K and V (value, token, head, page).
//
// A box of keys must not bring in those of the next request, which may hold NaN. So ragged K and V
// are described as overlapping pages, one box long, of which one starts at every token. TMA gives
// zeros past the end of a page, so a box can start late in the page that ends where the request
// does.
#pragma once

#include <cuda.h>

#include "kernels/common/params.h"

namespace attn::sm90 {

// For pages that TMA cannot load. A row lies `unit` * (page * page_step + token * token_step) bytes
// into its head, so that 32 bits name it.
struct RowSteps {
  uint32_t unit;  // 0: some row has no such name.
  uint32_t page_step;
  uint32_t token_step;
};

struct TensorMaps {
  CUtensorMap k;
  CUtensorMap k_rope;
  CUtensorMap v;
  CUtensorMap q;
  Divisor box;  // Keys in a box: a whole tile, a power of two from 8, or 1 without TMA.
  int32_t tile_boxes;
  int32_t query_box;  // Tokens in 64 packed rows, or 0 where TMA cannot load them.
  RowSteps k_rows;
  RowSteps v_rows;
};

TensorMaps make_tensor_maps(const RunParams& p, int tile_keys, bool with_queries);

}  // namespace attn::sm90
