// Padding: a run's rows after the batch's last query. They get output 0 and LSE -inf, unless the
// caller keeps them.
#pragma once

#include "kernels/common/convert.h"
#include "kernels/common/params.h"

#include <cmath>

namespace attn {

// The tokens to fill, for a header that the run can follow.
ATTN_HD Range padding_tokens(const RunParams& p, const Header& header) {
  return {p.keep_padding ? p.num_tokens : header.token_end, p.num_tokens};
}

// One GPU thread's share of the padding: the same 16 bytes of rows that lie a fixed step apart.
// Making one touches no memory, so it may come before the wait for the prior kernel.
class PaddingShare {
 public:
  // There must be a thread for each 16 bytes of one row.
  ATTN_HD PaddingShare(const RunParams& p, Range tokens, uint32_t thread, uint32_t threads) {
    if (tokens.empty()) return;
    const auto heads = static_cast<uint32_t>(p.problem.q_heads);
    const auto row_bytes = static_cast<uint32_t>(p.problem.dim_v * dtype_bytes(p.out.dtype));
    const uint32_t row_threads = ceil_div(row_bytes, kStoreBytes);
    const uint32_t row = thread / row_threads;
    const uint32_t step = threads / row_threads;
    offset_ = thread % row_threads * kStoreBytes;
    half_store_ = row_bytes - offset_ < kStoreBytes;
    first_ = {tokens.begin + row / heads, row % heads};
    step_ = {step / heads, step % heads};
    token_end_ = row < step ? tokens.end : 0;
  }

  ATTN_HD bool empty() const { return first_.token >= token_end_; }

  // Zero is all zero bits in every type. On a GPU, rows start on multiples of 16 bytes, and their
  // length is a multiple of 8.
  ATTN_HD void fill(const RunParams& p) const {
    const auto heads = static_cast<uint32_t>(p.problem.q_heads);
    if (half_store_) {
      fill_rows(p.out.values, offset_, heads, uint64_t{0});
    } else {
      fill_rows(p.out.values, offset_, heads, Float4{});
    }
    if (offset_ == 0 && p.out.lse) fill_rows(p.out.lse, 0, heads, -INFINITY);
  }

 private:
  static constexpr uint32_t kStoreBytes = sizeof(Float4);

  // Unsigned, since the step after the last token may pass INT32_MAX.
  struct Row {
    uint32_t token = 0;
    uint32_t head = 0;
  };

  // One warp may have a scheduler to itself, so the loop only adds.
  template <class T>
  ATTN_HD void fill_rows(const Rows& rows, uint32_t offset, uint32_t heads, T value) const {
    const auto bytes = [&](int64_t tokens, int64_t more_heads) {
      return tokens * rows.token_stride + more_heads * rows.head_stride;
    };
    const int64_t step = bytes(step_.token, step_.head);
    const int64_t carrying_step = step + bytes(1, -int64_t{heads});
    int64_t at = bytes(first_.token, first_.head) + offset;
    ATTN_ROLLED
    for (Row row = first_; row.token < token_end_;) {
      store_as(rows.data + at, value);
      const bool carries = row.head + step_.head >= heads;
      row.token += step_.token + (carries ? 1 : 0);
      row.head += step_.head - (carries ? heads : 0);
      at += carries ? carrying_step : step;
    }
  }

  Row first_;
  Row step_;
  uint32_t token_end_ = 0;
  uint32_t offset_ = 0;  // In bytes.
  bool half_store_ = false;
};

}  // namespace attn
