#include "src/core/require.h"

#include "src/base/dtype.h"

#include <array>
#include <cmath>
#include <cstdio>

namespace attn {

int32_t size_field(const char* name, int32_t value, int32_t least, int32_t limit) {
  require(value >= least, name, " is ", value, ", but must be at least ", least);
  if (value > limit)
    fail(ATTN_ERROR_UNSUPPORTED, name, " is ", value, ", but the limit is ", limit);
  return value;
}

int32_t size_or(const char* name, int32_t value, int32_t fallback, int32_t limit) {
  require(value >= 0, name, " is ", value, ", but must be positive, or 0 for the default");
  return value == 0 ? fallback : size_field(name, value, 1, limit);
}

bool switch_field(const char* name, int32_t value) {
  require(value == 0 || value == 1, name, " is ", value, ", but must be 0 or 1");
  return value == 1;
}

void require_factor(const char* name, float value) {
  if (std::isfinite(value) && value >= 0) return;
  std::array<char, 32> digits{};
  std::snprintf(digits.data(), digits.size(), "%g", value);
  fail(ATTN_ERROR_INVALID, name, " is ", digits.data(),
       ", but must be finite and positive, or 0 for the default");
}

void require_absent(const char* name, const void* pointer, const char* why) {
  require(pointer == nullptr, name, " is given, but ", why);
}

void require_plain_batch(const attn_batch& batch) {
  constexpr const char* kWhy =
      "the plans of attn_select and attn_recur take only q_offsets and kv_lens";
  require_absent("kv_offsets", batch.kv_offsets, kWhy);
  require_absent("tree_mask", batch.tree_mask, kWhy);
  require_absent("tree_lens", batch.tree_lens, kWhy);
  require_absent("tree_positions", batch.tree_positions, kWhy);
  require_absent("span_offsets", batch.span_offsets, kWhy);
  require_absent("spans", batch.spans, kWhy);
  require(batch.num_prefixes == 0, "num_prefixes is ", batch.num_prefixes, ", but ", kWhy);
}

void require_reserved(int32_t reserved) {
  require(reserved == 0, "reserved is ", reserved, ", but must be 0");
}

attn_dtype dtype_field(const char* name, attn_dtype value, attn_dtype fallback, Dtypes allowed) {
  const attn_dtype dtype = value == ATTN_DTYPE_DEFAULT ? fallback : value;
  for (const attn_dtype candidate : allowed) {
    if (candidate == dtype) return dtype;
  }
  std::string names;
  for (const attn_dtype candidate : allowed) {
    names += text(names.empty() ? "" : ", ", dtype_name(candidate));
  }
  fail(ATTN_ERROR_INVALID, name, " is ", value, " (", dtype_name(value), "), but must be one of ",
       names);
}

}  // namespace attn
