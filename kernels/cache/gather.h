// Cache gather. A row is a token of the output, and its pieces are the runs of its K, then of its
// V.
#pragma once

#include "kernels/cache/slots.h"
#include "kernels/common/packed_row.h"
#include "kernels/common/paging.h"
#include "kernels/common/run_format.h"

namespace attn {

template <class Format>
class GatherJob {
 public:
  struct Row {
    int32_t token;
    Slot slot;  // Invalid if the token belongs to no request, or is at fault.
  };

  explicit GatherJob(const GatherParams& p)
      : p_(p),
        k_(p.cache.kv_heads, p.k ? p.cache.dim_qk / kWidth : 0),
        v_(p.cache.kv_heads, p.v ? p.cache.dim_v / kWidth : 0) {}

  // Row r also checks request r, since unsound offsets may give a request no token.
  ATTN_HD int32_t rows() const {
    return p_.num_requests > 0 ? greater(p_.num_tokens, p_.num_requests) : 0;
  }
  ATTN_HD int32_t pieces() const { return k_.count + v_.count; }

  ATTN_HD Row read_row(int32_t token) const {
    if (token < p_.num_requests) check_tokens(token);
    const int32_t request = request_of(token);
    const Range tokens = check_tokens(request);
    return {token, tokens.contains(token) ? check_slot(request, token - tokens.begin) : Slot{}};
  }

  ATTN_HD void move_piece(const Row& row, int32_t index) const {
    if (!row.slot.valid()) return;
    const KvView& kv = p_.cache.kv;
    if (index < k_.count) return gather(row, kv.k, kv.k_scale, p_.k, k_, index);
    gather(row, kv.v, kv.v_scale, p_.v, v_, index - k_.count);
  }

 private:
  static constexpr int kWidth = Format::kWidth;

  // The last request that starts at or before `token`.
  ATTN_HD int32_t request_of(int32_t token) const {
    Range left{0, p_.num_requests};
    while (left.size() > 1) {
      const int32_t middle = left.begin + left.size() / 2;
      left = p_.offsets[middle] <= token ? Range{middle, left.end} : Range{left.begin, middle};
    }
    return left.begin;
  }

  ATTN_HD Range check_tokens(int32_t request) const {
    const int64_t begin = p_.offsets[request];
    const int64_t end = p_.offsets[request + 1];
    if (0 <= begin && begin <= end && end <= p_.num_tokens) {
      return {static_cast<int32_t>(begin), static_cast<int32_t>(end)};
    }
    report_fault(p_.status, ATTN_FAULT_OFFSETS, request);
    return {};
  }

  // The slot of the request's key `taken` past its start.
  ATTN_HD Slot check_slot(int32_t request, int32_t taken) const {
    const KvView& kv = p_.cache.kv;
    const TableRow row = table_row(p_.table, request);
    const int64_t start = p_.starts ? p_.starts[request] : 0;
    if (start >= 0 && start < int64_t{row.size} * kv.page_tokens - taken) {
      const int64_t key = start + taken;
      const int64_t page = p_.table.pages[row.begin + key / kv.page_tokens];
      if (page >= 0 && page < kv.num_pages) {
        return {static_cast<int32_t>(page), static_cast<int32_t>(key % kv.page_tokens)};
      }
    }
    report_fault(p_.status, ATTN_FAULT_PAGE, request);
    return {};
  }

  ATTN_HD void gather(const Row& row, const Pages& pages, const Scales& scales, const Rows& out,
                      const HeadPieces& pieces, int32_t index) const {
    const int32_t head = pieces.head(index);
    const int32_t i = pieces.piece(index) * kWidth;
    const char* source = pages.at(row.slot, head);
    char* destination = out.at(row.token, head);
    if (is_fp8(p_.dtype)) return copy_codes<kWidth>(source, i, destination, i);
    const float scale = scales[head];
    float values[kWidth];
    const attn_dtype stored = Format::known(p_.cache.dtype);
    if (is_fp8(stored) && p_.cache.row_format != ATTN_ROW_PLAIN) {
      PackedRow(packed_format(p_.cache.row_format), p_.cache.kv, row.slot).load(i, values);
    } else {
      load_values(source, stored, i, values);
    }
    for (float& value : values) value *= scale;
    store_values(destination, p_.dtype, i, values);
  }

  GatherParams p_;
  HeadPieces k_;
  HeadPieces v_;
};

// Calls visit(GatherJob).
template <class Visitor>
void visit_job(const GatherParams& p, const Visitor& visit) {
  visit_format((p.cache.dim_qk | p.cache.dim_v) % kVectorRun == 0, p.cache.dtype,
               [&](auto format) { visit(GatherJob<decltype(format)>(p)); });
}

}  // namespace attn
