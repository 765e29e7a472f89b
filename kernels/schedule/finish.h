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
};

// Reads four columns of splits way, way + ways, ... of a row. Making one reads nothing.
class SplitReader {
 public:
  ATTN_HD SplitReader(const RunParams& p, const MergeRow& row, int32_t column, int32_t way,
                      int32_t ways)
      : lses_(p.workspace.partial_lse),
        values_(p.workspace.partial_out + column),
        width_(p.problem.dim_v),
        ways_(ways),
        own_(share_of(row.merge.own, row, way)),
        prefix_(share_of(row.merge.prefix, row, way)) {}

  // Blends them in order, with a batch of loads in flight at a time.
  ATTN_HD Blend blend() const {
    Blend blend;
    for (Share share = own_, next = prefix_; share.left > 0 || next.left > 0;) {
      if (share.left <= 0) {
        share = next;
        next.left = 0;
      }
      add_batch(blend, share);
    }
    return blend;
  }

 private:
  static constexpr int kBatch = 5;

  struct Share {
    int32_t partial;
    int32_t step;
    int32_t left;  // Splits from this one on, those of other ways included.
  };

  ATTN_HD Share share_of(const Splits& splits, const MergeRow& row, int32_t way) const {
    return {splits.first + way * splits.split_stride + row.head * splits.head_stride + row.row,
            ways_ * splits.split_stride, row.exists() ? splits.count - way : 0};
  }

  ATTN_HD void add_batch(Blend& blend, Share& share) const {
    float lse2[kBatch];
    Float4 values[kBatch];
    for (int i = 0; i < kBatch; ++i, share.left -= ways_) {
      lse2[i] = share.left > 0 ? lses_[share.partial] : -INFINITY;
      values[i] =
          share.left > 0 ? load_as<Float4>(values_ + int64_t{share.partial} * width_) : Float4{};
      if (share.left > ways_) share.partial += share.step;
    }
    float top = blend.max2;
    for (const float lse : lse2) top = fmaxf(top, lse);
    blend.rebase(top);
    for (int i = 0; i < kBatch; ++i) {
      const float weight = lse2[i] == -INFINITY ? 0 : weight_of(lse2[i] - top);
      blend.sum += weight;
      blend.add(weight, values[i]);
    }
  }

  const float* lses_;
  const float* values_;
  int32_t width_;
  int32_t ways_;
  Share own_;
  Share prefix_;
};

// Where a merged row goes. Making one reads nothing.
class MergeTarget {
 public:
  ATTN_HD MergeTarget(const RunParams& p, const MergeRow& row)
      : query_(query_row(p.problem, row.merge.q_begin, row.merge.head_begin + row.head,
                         row.merge.row_begin + row.row)),
        values_(p.out.values.at(query_.token, query_.head)) {}

  ATTN_HD void store(const RunParams& p, int32_t column, const Blend& blend) const {
    const RowEnd end = end_row(blend.max2, blend.sum, sink_log2(p.out.sinks, query_.head));
    store4(values_, p.out.dtype, column,
           blend.scaled(rough_ratio(end.factor, p.out.scale[query_.head])));
    if (column == 0 && p.out.lse) *p.out.lse.at<float>(query_.token, query_.head) = end.lse2 * kLn2;
  }

 private:
  QueryRow query_;
  char* values_;
};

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
