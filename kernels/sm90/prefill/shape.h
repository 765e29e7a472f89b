// Tile sizes of the prefill kernel. Plain C++, since the schedule needs them too.
#pragma once

#include "kernels/common/problem.h"

namespace attn::sm90::prefill {

constexpr int kGroupRows = 64;  // Of a computing warpgroup.

// 192 stands for 192/128, which has plain 16-bit instances only.
ATTN_HD int padded_dim(const Problem& problem) {
  const int dim = greater(problem.dim_qk, problem.dim_v);
  if (dim <= 128) return dim <= 64 ? 64 : 128;
  const bool plain = !is_fp8(problem.kv_dtype) && !problem.general_scores();
  return dim <= 192 && problem.dim_v <= 128 && plain ? 192 : 256;
}

// Computing warpgroups, for a padded head size. At size 64 the softmax takes longer than the
// products, and a third warpgroup hides its latency.
constexpr int groups(int dim, bool fp8_cache) { return dim == 64 && !fp8_cache ? 3 : 2; }

constexpr int tile_keys(int dim, bool fp8_cache, bool fp8_scores) {
  if (fp8_scores) return 160;
  if (dim == 256) return fp8_cache ? 64 : 80;
  return groups(dim, fp8_cache) == 3 ? 80 : 128;
}

}  // namespace attn::sm90::prefill
