// Views of the caller's device memory. The core has checked their extents and resolved their
// strides, which here count bytes.
#pragma once

#include "attn/attn.h"
#include "kernels/common/hd.h"

namespace attn {

// An int32 or int64 array whose contents are not trusted.
struct IndexArray {
  const void* data = nullptr;
  int64_t size = 0;
  bool wide = false;

  ATTN_HD explicit operator bool() const { return data != nullptr; }
  ATTN_HD int64_t operator[](int64_t i) const {
#if ATTN_ON_DEVICE
    // Without a branch, so that several reads can be in flight together.
    const int32_t* words = static_cast<const int32_t*>(data) + (wide ? 2 * i : i);
    const int32_t low = words[0];
    const int32_t high = words[wide ? 1 : 0];
    return int64_t{wide ? high : low >> 31} << 32 | static_cast<uint32_t>(low);
#else
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
#endif
  }
};

// [tokens, heads, ...]
struct Rows {
  char* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  ATTN_HD explicit operator bool() const { return data != nullptr; }
  template <class T = char>
  ATTN_HD T* at(int32_t token, int32_t head) const {
    // Neither is negative, and a GPU multiplies unsigned numbers in half the instructions.
    return reinterpret_cast<T*>(data + static_cast<uint32_t>(token) * token_stride +
                                static_cast<uint32_t>(head) * head_stride);
  }
};

// Where a key is stored. A ragged tensor is one page that holds all of its rows.
struct Slot {
  int32_t page = -1;
  int32_t token = 0;

  ATTN_HD bool valid() const { return page >= 0; }
};

// [pages, tokens, heads, ...]
struct Pages {
  char* data = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  ATTN_HD explicit operator bool() const { return data != nullptr; }
  ATTN_HD char* at(Slot slot, int32_t head) const {
    return data + slot.page * page_stride + slot.token * token_stride + head * head_stride;
  }
};

// One value for each head, or with a step of 0 for all of them. Absent means 1.
struct Scales {
  const float* data = nullptr;
  int32_t step = 0;

  ATTN_HD float operator[](int32_t head) const {
    return data != nullptr ? data[static_cast<int32_t>(head * step)] : 1.0F;
  }
};

struct Sinks {
  const void* data = nullptr;
  attn_dtype dtype = ATTN_DTYPE_F32;
};

struct PageTable {
  IndexArray pages;
  IndexArray rows;     // Optional, dense only.
  IndexArray offsets;  // Present for CSR.
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t num_rows = 0;  // Dense rows that fit whole in `pages`.
};

// A cache, or ragged K and V.
struct KvView {
  Pages k;
  Pages k_rope;  // Optional: the values of K from k_dim on.
  Pages v;       // Equal to `k` where V is part of K.
  Scales k_scale;
  Scales v_scale;
  int32_t k_dim = 0;        // Values of a head in `k`.
  int32_t num_pages = 0;    // 1 when ragged.
  int32_t page_tokens = 0;  // The page size, or the rows of a ragged tensor.
};

// Where finished rows go.
struct Output {
  Rows values;
  Rows lse;  // Optional.
  Scales scale;
  Sinks sinks;
  attn_dtype dtype = 0;
};

}  // namespace attn
