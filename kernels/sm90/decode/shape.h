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

// Two where one would not hold the plan's longest decode query. At size 256 two do not fit.
constexpr int row_tiles(const Problem& problem) {
  const int group = problem.group.value;
  const int tokens = problem.sparse() ? 1 : lesser(problem.max_query_len, max_query_len(group));
  return tokens * group > kTileRows && padded_dim(problem) <= 128 ? 2 : 1;
}

}  // namespace attn::sm90::decode
