// The last step of a run: merges split work, fills padding rows, and reports a schedule that the
// run could not follow. A task is four neighbouring values of one row.
#pragma once

#include "kernels/common/blend.h"
#include "kernels/common/fault.h"
#include "kernels/common/params.h"

namespace attn {

// Row `row` of KV head head_begin + `head`, if the merge has one.
struct MergeRow {
  Merge merge;
  int32_t head;
  int32_t row;

  ATTN_HD MergeRow(const RunParams& p, const Header& header, int32_t index)
      : merge(p.workspace.merges[index / header.merge_rows]),
        head(index % header.merge_rows / merge.row_count),
        row(index % header.merge_rows % merge.row_count) {}

  ATTN_HD bool exists() const { return head < merge.head_count; }
  ATTN_HD int32_t splits() const { return merge.own.count + merge.prefix.count; }

  ATTN_HD int32_t partial(int32_t split) const {
    const bool own = split < merge.own.count;
    const Splits from = own ? merge.own : merge.prefix;
    return from.first + (own ? split : split - merge.own.count) * from.split_stride +
           head * from.head_stride + row;
  }
};

// Blends splits way, way + ways, ... in that order, with a batch of loads in flight at a time.
ATTN_HD Blend blend_splits(const RunParams& p, const MergeRow& row, int32_t column, int32_t way,
                           int32_t ways) {
  constexpr int kBatch = 6;
  Blend blend;
  for (int32_t first = way; first < row.splits(); first += kBatch * ways) {
    float lse2[kBatch];
    Float4 values[kBatch];
    float top = blend.max2;
    for (int i = 0; i < kBatch; ++i) {
      const bool exists = first + i * ways < row.splits();
      const int64_t partial = row.partial(exists ? first + i * ways : first);
      const float* from = p.workspace.partial_out + partial * p.problem.dim_v + column;
      lse2[i] = exists ? p.workspace.partial_lse[partial] : -INFINITY;
      values[i] = exists ? load_as<Float4>(from) : Float4{};
    }
    for (const float lse : lse2) top = fmaxf(top, lse);
    blend.rebase(top);
    for (int i = 0; i < kBatch; ++i) {
      const float weight = lse2[i] == -INFINITY ? 0 : weight_of(lse2[i] - top);
      blend.sum += weight;
      blend.add(weight, values[i]);
    }
  }
  return blend;
}

ATTN_HD void store_blend(const RunParams& p, const MergeRow& row, int32_t column,
                         const Blend& blend) {
  const QueryRow query = query_row(p.problem, row.merge.q_begin, row.merge.head_begin + row.head,
                                   row.merge.row_begin + row.row);
  const RowEnd end = end_row(blend.max2, blend.sum, sink_log2(p.out.sinks, query.head));
  store4(p.out.values.at(query.token, query.head), p.out.dtype, column,
         blend.scaled(end.factor / p.out.scale[query.head]));
  if (column == 0 && p.out.lse) *p.out.lse.at<float>(query.token, query.head) = end.lse2 * kLn2;
}

ATTN_HD int64_t padding_rows(const RunParams& p, const Header& header) {
  return p.keep_padding ? 0 : int64_t{p.num_tokens - header.token_end} * p.problem.q_heads;
}

ATTN_HD void fill_padding(const RunParams& p, const Header& header, int64_t row, int32_t column) {
  const int32_t token = header.token_end + static_cast<int32_t>(row / p.problem.q_heads);
  const auto head = static_cast<int32_t>(row % p.problem.q_heads);
  store4(p.out.values.at(token, head), p.out.dtype, column, {});
  if (column == 0 && p.out.lse) *p.out.lse.at<float>(token, head) = -INFINITY;
}

ATTN_HD void report_unusable_schedule(const RunParams& p, const Header& header) {
  if (header.signature != p.workspace.signature) {
    report_fault(p.status, ATTN_FAULT_WORKSPACE, 0);
    return;
  }
  int32_t r = 0;
  while (r + 1 < header.num_requests && header.q_offsets[r] >= 0 &&
         header.q_offsets[r + 1] >= header.q_offsets[r] &&
         header.q_offsets[r + 1] <= lesser(p.num_tokens, p.problem.max_tokens)) {
    ++r;
  }
  report_fault(p.status, ATTN_FAULT_OFFSETS, r);
}

}  // namespace attn
