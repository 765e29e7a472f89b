// The one description of each field of attn_plan_desc that says what is computed. From it follow a
// plan's checks, which plans share a schedule, captures, tuning keys, the flags of `attn explain`
// and the keys of a workload.
#pragma once

#include "attn/attn.h"

#include <array>
#include <cstring>

namespace attn {

struct PlanField {
  // Each takes four bytes. A size is required, a count may be 0, and a factor is a float.
  enum Kind : uint8_t { kSize, kCount, kSwitch, kDtype, kFactor };
  // Whether the field shapes a schedule, or only the runs that follow it. If in doubt, the first.
  enum Shapes : uint8_t { kSchedule, kRuns };
  // What the key of a tuning profile's entry keeps of the field.
  enum Tuning : uint8_t { kExact, kRoundedUp, kWhetherSet, kNothing };

  const char* name;
  size_t offset;
  Kind kind;
  Shapes shapes;
  Tuning tuning;
  const char* help;  // Of its flag. NULL for none, where no kernel is chosen by it.

  // T is float for a factor. As int32_t, any field gives its bits.
  template <class T = int32_t>
  T get(const attn_plan_desc& desc) const {
    T value;
    std::memcpy(&value, reinterpret_cast<const char*>(&desc) + offset, sizeof value);
    return value;
  }

  template <class T>
  void set(attn_plan_desc& desc, T value) const {
    static_assert(sizeof value == sizeof(int32_t));
    std::memcpy(reinterpret_cast<char*>(&desc) + offset, &value, sizeof value);
  }
};

// clang-format off
#define ATTN_PLAN_FIELDS(X) \
  X(q_heads,         kSize,   kSchedule, kExact,      "query heads") \
  X(kv_heads,        kCount,  kSchedule, kExact,      "KV heads (default: query heads)") \
  X(dim_qk,          kSize,   kSchedule, kExact,      "head size of Q and K") \
  X(dim_v,           kCount,  kSchedule, kExact,      "head size of V (default: that of Q and K)") \
  X(q_dtype,         kDtype,  kRuns,     kExact,      "bf16 (default), f16, f32, e4m3 or e4m3fnuz") \
  X(kv_dtype,        kDtype,  kRuns,     kExact,      "type of K and V (default: Q's)") \
  X(out_dtype,       kDtype,  kRuns,     kExact,      "default: Q's, or bf16 for an FP8 Q") \
  X(page_size,       kCount,  kSchedule, kExact,      "keys in a page, or 0 for ragged K and V") \
  X(max_requests,    kSize,   kSchedule, kRoundedUp,  "requests in a batch") \
  X(max_tokens,      kSize,   kSchedule, kRoundedUp,  "query tokens in a batch") \
  X(max_query_len,   kCount,  kSchedule, kRoundedUp,  "query tokens in a request: 1 for decode") \
  X(max_kv_len,      kSize,   kSchedule, kNothing,    "keys in a request") \
  X(scale,           kFactor, kRuns,     kNothing,    nullptr) \
  X(causal,          kSwitch, kSchedule, kExact,      "causal mask") \
  X(window,          kCount,  kSchedule, kExact,      "sliding window") \
  X(window_right,    kCount,  kSchedule, kExact,      "window to the right") \
  X(chunk_size,      kCount,  kSchedule, kExact,      "chunked mask") \
  X(max_tree_len,    kCount,  kSchedule, kExact,      "tree masks over this many keys") \
  X(spans,           kSwitch, kSchedule, kExact,      "spans, such as images") \
  X(alibi,           kSwitch, kSchedule, kExact,      "ALiBi") \
  X(top_k,           kCount,  kSchedule, kExact,      "sparse attention with this many blocks") \
  X(block_size,      kCount,  kSchedule, kExact,      "keys in a block (default: a page's)") \
  X(shared_prefixes, kSwitch, kSchedule, kExact,      "prefix groups") \
  X(batch_invariant, kSwitch, kSchedule, kExact,      "bits that do not depend on the batch") \
  X(cp_size,         kCount,  kSchedule, kExact,      "context-parallel ranks") \
  X(cp_rank,         kCount,  kSchedule, kNothing,    "this rank") \
  X(cp_interleave,   kCount,  kSchedule, kExact,      "positions in a rank's turn") \
  X(softcap,         kFactor, kRuns,     kWhetherSet, "soft cap on scores") \
  X(v_in_k,          kSwitch, kRuns,     kExact,      "V is part of K, as in MLA") \
  X(row_format,      kCount,  kRuns,     kExact,      "packed latent rows: 656 or 584") \
  X(index_lens,      kSwitch, kRuns,     kExact,      "lists come with their lengths") \
  X(indices_are_slots, kSwitch, kRuns,   kExact,      "lists name slots, not positions") \
  X(extra_ratio,     kCount,  kSchedule, kExact,      "positions in an extra cache's entry") \
  X(extra_page_size, kCount,  kRuns,     kExact,      "its page size (default: the cache's)")
// clang-format on

#define ATTN_ROW(name, kind, shapes, tuning, help) \
  PlanField{#name,                                 \
            offsetof(attn_plan_desc, name),        \
            PlanField::kind,                       \
            PlanField::shapes,                     \
            PlanField::tuning,                     \
            help},
inline constexpr std::array kPlanFields = {ATTN_PLAN_FIELDS(ATTN_ROW)};
#undef ATTN_ROW

// Those of MLA, as 576/512 and 320/256.
constexpr bool has_latent_sizes(const attn_plan_desc& desc) {
  return desc.dim_qk > 256 && desc.dim_v < desc.dim_qk;
}

// Stops compiling when the struct has a field that the table lacks. Only the count matters.
inline void every_plan_field_is_in_the_table(const attn_plan_desc& desc) {
#define ATTN_NAME(name, ...) name,
  [[maybe_unused]] const auto& [ATTN_PLAN_FIELDS(ATTN_NAME) struct_size, reserved, decode_kernel,
                                prefill_kernel, decode_workers, split_keys] = desc;
#undef ATTN_NAME
}

}  // namespace attn
