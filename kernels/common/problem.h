// A validated plan descriptor with every default filled in.
#pragma once

#include "attn/attn.h"
#include "kernels/common/hd.h"

namespace attn {

// Limits that keep positions, packed rows and their sums inside int32.
constexpr int32_t kMaxKvLen = 1 << 29;      // Also bounds windows, chunks and top_k * block_size.
constexpr int32_t kMaxQueryRows = 1 << 29;  // max_tokens * q_heads.
constexpr int32_t kMaxRequests = 1 << 22;

ATTN_HD constexpr int dtype_bytes(attn_dtype dtype) {
  switch (dtype) {
    case ATTN_DTYPE_E4M3:
    case ATTN_DTYPE_E4M3FNUZ:
      return 1;
    case ATTN_DTYPE_BF16:
    case ATTN_DTYPE_F16:
      return 2;
    case ATTN_DTYPE_I64:
      return 8;
    default:
      return 4;
  }
}

ATTN_HD constexpr bool is_fp8(attn_dtype dtype) { return dtype_bytes(dtype) == 1; }

// Context parallelism. A "position" is global; a "key" indexes what this rank stores. With one rank
// they are equal.
struct Shard {
  Divisor size;
  Divisor interleave;
  int32_t rank = 0;

  ATTN_HD bool holds(int32_t position) const {
    return size.remainder(interleave.quotient(position)) == rank;
  }

  // How many of this rank's keys lie before `position`. For a position it holds, that is its key.
  ATTN_HD int32_t keys_before(int32_t position) const {
    if (size.value == 1) return position;
    const int32_t rounds = size.quotient(interleave.quotient(position));
    const int32_t rest = position - (rounds * size.value + rank) * interleave.value;
    return rounds * interleave.value + clamped(rest, 0, interleave.value);
  }

  ATTN_HD int32_t position_of(int32_t key) const {
    if (size.value == 1) return key;
    return key + (interleave.quotient(key) * (size.value - 1) + rank) * interleave.value;
  }
};

struct Problem {
  int32_t q_heads = 0;
  int32_t kv_heads = 0;
  Divisor group;  // Query heads for each KV head.
  int32_t dim_qk = 0;
  int32_t dim_v = 0;
  attn_dtype q_dtype = 0;
  attn_dtype kv_dtype = 0;
  attn_dtype out_dtype = 0;
  bool v_in_k = false;  // If not, V may still be part of K in a run.
  bool paged = false;
  Divisor page_size;  // 1 when ragged.

  int32_t max_requests = 0;
  int32_t max_tokens = 0;
  int32_t max_query_len = 0;
  int32_t max_kv_len = 0;

  float scale = 0;
  float softcap = 0;  // 0 for none, as are the windows, max_tree_len and top_k.
  bool alibi = false;
  bool causal = false;
  bool chunked = false;
  bool spans = false;
  int32_t window = 0;
  int32_t window_right = 0;
  Divisor chunk_size;
  int32_t max_tree_len = 0;

  int32_t top_k = 0;
  Divisor block_size;

  bool shared_prefixes = false;
  bool batch_invariant = false;
  Shard shard;
  attn_row_format row_format = ATTN_ROW_PLAIN;

  // A sparse token's keys are a list: see key_list.h.
  int32_t window_keys = 0;  // Its first places, which are the window. 0: masks apply to it instead.
  bool index_lens = false;
  bool indices_are_slots = false;
  bool has_extra = false;
  Divisor extra_ratio;
  Divisor extra_page_size;

  ATTN_HD constexpr bool packed() const { return row_format != ATTN_ROW_PLAIN; }
  ATTN_HD constexpr bool sparse() const { return top_k > 0 || window_keys > 0; }
  // Of a sparse plan: whether its keys are subject to the masks.
  ATTN_HD constexpr bool lists_positions() const { return window_keys == 0 && !indices_are_slots; }

  // The entries of the extra cache that a position sees.
  ATTN_HD int32_t entries_at(int32_t position) const {
    return has_extra ? extra_ratio.quotient(greater(position + 1, 0)) : 0;
  }

  // Whether the keys that a query sees lie at fixed distances from its position.
  ATTN_HD bool has_sliding_keys() const { return !chunked && shard.size.value == 1; }

  // Whether scores need more than a scale and one range of visible keys for each row.
  ATTN_HD bool general_scores() const { return softcap > 0 || alibi || spans || max_tree_len > 0; }
};

}  // namespace attn
