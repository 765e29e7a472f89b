// The one description of each array of attn_run_args whose type and shape follow from the plan.
// From it follow a run's checks, captures, replays and the Python binding's checks.
#pragma once

#include "attn/attn.h"

#include <cstddef>
#include <tuple>

namespace attn {

struct RunArray {
  // Where the plan takes it at all.
  enum Need : uint8_t { kRequired, kOptional };
  // As a width: one value, which has no dimension of its own.
  static constexpr int32_t kScalar = -1;

  const char* name;
  const char* why_not;  // A plan does not take it.
  attn_dtype dtype;
  bool is_taken;
  Need need;
  bool per_token;  // [num_tokens, heads, width] with strides, or else [heads].
  int32_t heads;
  int32_t width = kScalar;

  constexpr int32_t values_in_head() const { return width == kScalar ? 1 : width; }
};

#define ATTN_ARRAY(name, dtype, option, need, fields, ...)                          \
  visit(                                                                            \
      RunArray{#name, "the plan was made without " #option, ATTN_DTYPE_##dtype,     \
               static_cast<int32_t>(plan.option) > 0, RunArray::need, __VA_ARGS__}, \
      [](auto& holder) -> auto& { return holder.name; }, [](auto& a) { return std::tie fields; })
#define ATTN_PER_HEAD(name, dtype, option, need, heads) \
  ATTN_ARRAY(name, dtype, option, need, (a.name, a.name##_bytes), false, heads)
#define ATTN_PER_TOKEN(name, dtype, option, need, ...)                                    \
  ATTN_ARRAY(name, dtype, option, need,                                                   \
             (a.name, a.name##_bytes, a.name##_token_stride, a.name##_head_stride), true, \
             __VA_ARGS__)

// Calls visit(array, member, fields) for each. member(x) is the member of that name in any struct,
// and fields(args) ties its pointer, extent and strides. `plan` has the names of attn_plan_desc.
template <class Plan, class Visit>
constexpr void for_each_run_array(const Plan& plan, const Visit& visit) {
  ATTN_PER_HEAD(alibi_slopes, F32, alibi, kRequired, plan.q_heads);
  ATTN_PER_TOKEN(block_indices, I32, top_k, kRequired, plan.kv_heads, plan.top_k);
  ATTN_PER_TOKEN(index_lens, I32, index_lens, kOptional, plan.kv_heads);
}

#undef ATTN_PER_TOKEN
#undef ATTN_PER_HEAD
#undef ATTN_ARRAY

// Of attn_run_args, in the fields that the table does not describe.
constexpr size_t run_args_bytes_outside_the_table() {
  size_t bytes = sizeof(attn_run_args);
  for_each_run_array(attn_plan_desc{},
                     [&](const RunArray& array, auto /*member*/, auto /*fields*/) {
                       bytes -= (array.per_token ? 4 : 2) * sizeof(uint64_t);
                     });
  return bytes;
}

}  // namespace attn
