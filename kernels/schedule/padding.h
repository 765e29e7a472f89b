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
    ATTN_ROLLED
    for (Row row = first_; row.token < token_end_; row = row.after(step_, heads)) {
      const auto token = static_cast<int32_t>(row.token);
      const auto head = static_cast<int32_t>(row.head);
      char* const values = p.out.values.at(token, head) + offset_;
      if (half_store_) {
        store_as(values, uint64_t{0});
      } else {
        store_as(values, Float4{});
      }
      if (offset_ == 0 && p.out.lse) *p.out.lse.at<float>(token, head) = -INFINITY;
    }
  }

 private:
  static constexpr uint32_t kStoreBytes = sizeof(Float4);

  // Unsigned, since the step after the last token may pass INT32_MAX.
  struct Row {
    uint32_t token = 0;
    uint32_t head = 0;

    ATTN_HD Row after(Row step, uint32_t heads) const {
      const bool carries = head + step.head >= heads;
      return {token + step.token + (carries ? 1 : 0), head + step.head - (carries ? heads : 0)};
    }
  };

  Row first_;
  Row step_;
  uint32_t token_end_ = 0;
  uint32_t offset_ = 0;  // In bytes.
  bool half_store_ = false;
};

}  // namespace attn
