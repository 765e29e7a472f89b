// Cache copy. What a pair moves is cut into columns of bytes. Columns are independent, but within
// one a pair must be read before any later pair is written.
#pragma once

#include "kernels/cache/slots.h"
#include "kernels/common/fault.h"
#include "kernels/common/packed_row.h"

namespace attn {

class CopyJob {
 public:
  struct Piece {
    const char* source = nullptr;
    char* destination = nullptr;
    int32_t bytes = 0;  // 0 for a pair that is skipped or at fault.
  };

  // A column is at most `column_bytes` of one head of K or V.
  CopyJob(const CopyParams& p, int32_t column_bytes)
      : p_(as_bytes(p)),
        column_bytes_(column_bytes),
        k_bytes_(p_.cache.dim_qk * dtype_bytes(p.cache.dtype)),
        v_bytes_(p_.cache.v_in_k ? 0 : p_.cache.dim_v * dtype_bytes(p.cache.dtype)),
        k_(p.cache.kv_heads, ceil_div(k_bytes_, column_bytes)),
        v_(p.cache.kv_heads, ceil_div(v_bytes_, column_bytes)) {}

  ATTN_HD int32_t pairs() const { return p_.num_pairs; }
  ATTN_HD int64_t columns() const {
    return token_columns() * (p_.whole_pages ? p_.cache.kv.page_tokens : 1);
  }

  ATTN_HD Piece piece(int32_t pair, int64_t column) const {
    const int64_t source = p_.sources[pair];
    const int64_t destination = p_.destinations[pair];
    if (source < 0 || destination < 0) return {};
    const auto token = static_cast<int32_t>(column / token_columns());
    const Slot from = slot_of(source, token);
    const Slot to = slot_of(destination, token);
    if (!from.valid() || !to.valid()) {
      report_fault(p_.status, p_.whole_pages ? ATTN_FAULT_PAGE : ATTN_FAULT_SLOT, pair);
      return {};
    }
    const auto in = [&](const Pages& pages, const HeadPieces& pieces, int32_t bytes,
                        int32_t index) {
      const int32_t head = pieces.head(index);
      const int32_t offset = pieces.piece(index) * column_bytes_;
      return Piece{pages.at(from, head) + offset, pages.at(to, head) + offset,
                   lesser(column_bytes_, bytes - offset)};
    };
    const auto index = static_cast<int32_t>(column % token_columns());
    if (index < k_.count) return in(p_.cache.kv.k, k_, k_bytes_, index);
    return in(p_.cache.kv.v, v_, v_bytes_, index - k_.count);
  }

 private:
  // Shows a packed cache as a plain one, with any scales at the end of a page as its V.
  static CopyParams as_bytes(CopyParams p) {
    CacheView& cache = p.cache;
    if (cache.row_format == ATTN_ROW_PLAIN) return p;
    const PackedFormat format = packed_format(cache.row_format);
    cache.dim_qk = format.token_stride();
    cache.dim_v = format.scale_bytes();
    cache.v_in_k = !format.scales_apart;
    cache.kv.v.data += format.scales_offset(cache.kv.page_tokens, 0);
    cache.kv.v.token_stride = format.scale_bytes();
    return p;
  }

  ATTN_HD int64_t token_columns() const { return int64_t{k_.count} + v_.count; }

  ATTN_HD Slot slot_of(int64_t index, int32_t token) const {
    if (!p_.whole_pages) return slot_at(p_.cache.kv, index);
    return index < p_.cache.kv.num_pages ? Slot{static_cast<int32_t>(index), token} : Slot{};
  }

  CopyParams p_;
  int32_t column_bytes_;
  int32_t k_bytes_;  // Of one head.
  int32_t v_bytes_;
  HeadPieces k_;
  HeadPieces v_;
};

}  // namespace attn
