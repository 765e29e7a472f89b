// The last step of a run: merges split work, and reports a schedule that the run could not
// follow. A task is four neighbouring values of one row.
#pragma once

#include "kernels/common/blend.h"
#include "kernels/common/fault.h"
#include "kernels/common/params.h"
#include "kernels/common/prefetch.h"

namespace attn {

constexpr int32_t kLineFloats = 32;

// Row `row` of KV head head_begin + `head`, if the merge has one.
struct SplitRow {
  Merge merge;
  int32_t head;
  int32_t row;

  ATTN_HD SplitRow(const RunParams& p, const Header& header, int32_t index) {
    const int32_t number = divided(index, header.merge_rows);
    const int32_t place = index - number * header.merge_rows;
    merge = p.workspace.merges[number];
    head = divided(place, merge.row_count);
    row = place - head * merge.row_count;
  }

  ATTN_HD bool exists() const { return head < merge.head_count; }

  ATTN_HD QueryRow query(const Problem& problem) const {
    return query_row(problem, merge.q_begin, merge.head_begin + head, merge.row_begin + row);
  }

  ATTN_HD int32_t partial(const Splits& splits, int32_t split) const {
    return splits.first + split * splits.split_stride + head * splits.head_stride + row;
  }
};

// Splits way, way + ways, ... of a row. Making one reads nothing.
class SplitReader {
 public:
  static constexpr int kBatch = 5;  // Splits in flight at a time.

  ATTN_HD SplitReader(const SplitRow& row, const Splits& splits, int32_t way, int32_t ways)
      : ways_(ways),
        left_(row.exists() ? splits.count - way : 0),
        first_(row.partial(splits, way)),
        step_(ways * splits.split_stride) {
    settle(left_);
    settle(first_);
    settle(step_);
  }

  // Adds four of their columns in order, with a batch of loads in flight at a time.
  ATTN_HD void add_to(Blend& blend, const RunParams& p, int32_t column) const {
    const float* const columns = p.workspace.partial_out + column;
    const auto width = static_cast<uint32_t>(p.problem.dim_v);
    uint32_t partial = first_;
    ATTN_ROLLED
    for (int32_t left = left_; left > 0; left -= kBatch * ways_, partial += kBatch * step_) {
      float lse2[kBatch];
      Float4 values[kBatch];
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t split = i * ways_ < left ? partial + i * step_ : partial;
        values[i] = load_as<Float4>(columns + uint64_t{split} * width);
        lse2[i] = p.workspace.partial_lse[split];
      }
      for (int i = 1; i < kBatch; ++i) lse2[i] = i * ways_ < left ? lse2[i] : -INFINITY;
      float top = blend.max2;
      for (const float lse : lse2) top = fmaxf(top, lse);
      blend.rebase(top);
      for (int i = 0; i < kBatch; ++i) {
        const float weight = lse2[i] == -INFINITY ? 0 : weight_of(lse2[i] - top);
        blend.sum += weight;
        blend.add(weight, values[i]);
      }
    }
  }

  // Saves writing them back to memory. Each of the threads that have read the same lines calls it.
  ATTN_HD void discard(const RunParams& p, int32_t column) const {
    const float* const line = p.workspace.partial_out + column / kLineFloats * kLineFloats;
    ATTN_ROLLED
    for (int32_t i = column % kLineFloats / 4; i * ways_ < left_; i += kLineFloats / 4)
      discard_line(line + uint64_t{first_ + i * step_} * static_cast<uint32_t>(p.problem.dim_v));
  }

 private:
  int32_t ways_;
  int32_t left_;    // Splits from its first on, those of other ways included.
  uint32_t first_;  // Partial rows.
  uint32_t step_;
};

// Where a merged row goes. Making one reads nothing.
class MergeTarget {
 public:
  ATTN_HD MergeTarget(const RunParams& p, const SplitRow& row) {
    const QueryRow query = row.query(p.problem);
    head_ = row.exists() ? query.head : 0;
    values_ = p.out.values.at(query.token, query.head);
    lse_ = p.out.lse ? p.out.lse.at<float>(query.token, query.head) : nullptr;
    settle(values_);
    settle(lse_);
  }

  ATTN_HD void read_constants(const RunParams& p) {
    sink_ = sink_bits(p.out.sinks, head_);
    scale_ = p.out.scale[head_];
  }

  ATTN_HD void store(const RunParams& p, int32_t column, const Blend& blend) const {
    const RowEnd end = end_row(blend.max2, blend.sum, sink_from_bits(p.out.sinks, sink_));
    if (column == 0 && lse_ != nullptr) *lse_ = end.lse2 * kLn2;
    store_output(values_, p.out.dtype, column, blend.scaled(rough_ratio(end.factor, scale_)));
  }

 private:
  int32_t head_;
  char* values_;
  float* lse_;
  uint32_t sink_ = 0;
  float scale_ = 1;
};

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
