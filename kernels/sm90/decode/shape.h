// Sizes of the decode kernel. Plain C++, since the schedule needs them too.
#pragma once

#include "kernels/common/problem.h"

namespace attn::sm90::decode {

constexpr int kTileRows = 16;  // Packed query rows of a computing warp.

// Longer queries go to the prefill kernel.
constexpr int max_query_len(int group) { return greater(2 * kTileRows / group, 1); }

constexpr int padded_dim(const Problem& problem) {
  const int dim = greater(problem.dim_qk, problem.dim_v);
  return dim <= 64 ? 64 : dim <= 128 ? 128 : 256;
}

// The most rows in an item. At size 256 there is no room for the queries of a second row tile.
constexpr int item_rows(int dim) { return dim <= 128 ? 2 * kTileRows : kTileRows; }

}  // namespace attn::sm90::decode
