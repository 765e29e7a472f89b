// Checks of single fields. They build a message only when they fail.
#pragma once

#include "src/base/error.h"

#include <initializer_list>

namespace attn {

constexpr int32_t kMaxHeads = 1 << 16;
constexpr int32_t kMaxHeadSize = 1 << 16;

// Fails as an invalid argument. Pass the parts as they are: text() would run even on success.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) [[unlikely]] {
    fail<std::decay_t<const Parts>...>(ATTN_ERROR_INVALID, parts...);
  }
}

// Below `least` a size is invalid. Above `limit` it is only more than libattn supports.
int32_t size_field(const char* name, int32_t value, int32_t least, int32_t limit = INT32_MAX);

// A size for which 0 means `fallback`.
int32_t size_or(const char* name, int32_t value, int32_t fallback, int32_t limit = INT32_MAX);

bool switch_field(const char* name, int32_t value);

// Finite and positive, or 0 for the default.
void require_factor(const char* name, float value);

// For a pointer that this call would ignore. `why` completes "x is given, but ...".
void require_absent(const char* name, const void* pointer, const char* why);

// For an operation that takes only a batch's q_offsets, kv_lens and status.
void require_plain_batch(const attn_batch& batch);

void require_reserved(int32_t reserved);

using Dtypes = std::initializer_list<attn_dtype>;
inline constexpr Dtypes kFloatTypes = {ATTN_DTYPE_BF16, ATTN_DTYPE_F16, ATTN_DTYPE_F32};
inline constexpr Dtypes kValueTypes = {ATTN_DTYPE_BF16, ATTN_DTYPE_F16, ATTN_DTYPE_F32,
                                       ATTN_DTYPE_E4M3, ATTN_DTYPE_E4M3FNUZ};

attn_dtype dtype_field(const char* name, attn_dtype value, attn_dtype fallback, Dtypes allowed);

}  // namespace attn
