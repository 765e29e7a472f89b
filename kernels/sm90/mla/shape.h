// Sizes of the MLA decode kernel. Plain C++, since the schedule needs them too.
#pragma once

#include "kernels/common/problem.h"

namespace attn::sm90::mla {

// Of the latent sizes that it serves: 576/512, 512/512 and 320/256. 0 for any other.
constexpr int dim_v_for(int dim_qk) {
  return dim_qk == 576 || dim_qk == 512 ? 512 : dim_qk == 320 ? 256 : 0;
}

// The plain variant serves any dense plan, but is slow over pages that TMA cannot copy.
// The packed ones are sparse too.
enum class Variant { kPlain, kSmallPages, kSparse, kPacked656, kPacked584 };

constexpr int kBlockRows = 64;
constexpr int kKeys = 64;

// In any item.
constexpr int most_rows(const Problem& problem) {
  constexpr int kMany = 1 << 16;
  const int64_t tokens = problem.sparse() ? 1 : problem.max_query_len;
  const int64_t rows = problem.shared_prefixes ? kMany : tokens * problem.group.value;
  return static_cast<int>(lesser<int64_t>(rows, kMany));
}

// Blocks that share an item's rows. They read the same keys at the same time, so L2 serves all but
// one. Queries of a few tokens are taken to be drafts, which every request has. Sparse
// tokens share no keys.
ATTN_HD int blocks_per_worker(const Problem& problem) {
  const int tokens = problem.max_query_len <= 4 && !problem.sparse() ? problem.max_query_len : 1;
  return lesser(ceil_div(tokens * problem.group.value, kBlockRows), 4);
}

}  // namespace attn::sm90::mla
