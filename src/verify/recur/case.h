// What a case of the gated delta rule can say.
#pragma once

#include "src/verify/tensor.h"

namespace attn::test {

enum class Drafts : uint8_t {
  kNone,
  kInColumns,  // As in vLLM.
  kApart       // As in SGLang.
};

struct SlotLayout {
  bool paged = false;           // Each slot's two parts share a padded page, as in vLLM.
  bool channels_first = false;  // Its conv is [channels, rows].
  int32_t first_slot = 0;
};

struct RecurRequest {
  int32_t tokens = 0;
  bool is_new = false;
  bool skipped = false;
  int32_t accepted = 0;          // Above 0 it is a draft.
  std::vector<int32_t> parents;  // Of a tree. A chain has none.
  // It owns slots, and decides the random values. Default: the request's place in its batch.
  int32_t sequence = -1;
  bool at_fault = false;  // A test has spoilt its metadata: its rows may hold anything.
};

struct RecurCase {
  std::string name;
  // Capacities that are 0 become those of `requests`.
  attn_recur_desc plan{.struct_size = sizeof(attn_recur_desc),
                       .v_heads = 4,
                       .k_heads = 2,
                       .dim_k = 128,
                       .conv_width = 4};
  std::vector<RecurRequest> requests;
  Drafts drafts = Drafts::kNone;
  SlotLayout layout;

  bool fused = true;             // q, k and v are slices of one projection, and b and a of another.
  Order order = Order::kPacked;  // Of the output, and of inputs that are not fused.
  attn_dtype index_dtype = ATTN_DTYPE_I32;
  attn_dtype gate_dtype = ATTN_DTYPE_F32;  // Of a_log and dt_bias.
  attn_dtype conv_weight_dtype = ATTN_DTYPE_DEFAULT;
  int32_t first_row = 0;
  int32_t padding_rows = 0;
  bool keep_padding = false;

  // `a` and `b` are normal. With a_log near 0, g is about -softplus(a).
  double bias_mean = -3;  // Of dt_bias.
  double b_mean = 0;
  double a_log_mean = 0;
  uint64_t seed = 1;
};

// The plan with its sizes, types and capacities filled in.
attn_recur_desc filled_plan(const RecurCase& c);

inline int32_t conv_channels(const attn_recur_desc& plan) {
  return 2 * plan.k_heads * plan.dim_k + plan.v_heads * plan.dim_v;
}

// One with every feature drawn at random, of at most `max_tokens` for each request.
RecurCase random_recur_case(uint64_t seed, int32_t max_tokens);

// A line that says all but the seed.
std::string describe(const RecurCase& c);

}  // namespace attn::test
