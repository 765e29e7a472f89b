// The arguments of the schedule and attention kernels, on every backend.
#pragma once

#include "kernels/common/problem.h"
#include "kernels/common/views.h"
#include "kernels/schedule/work.h"

namespace attn {

struct ScheduleParams {
  Problem problem;
  Workspace workspace;

  // The core has checked that each array here is long enough for its count.
  int32_t num_requests = 0;
  IndexArray q_offsets;
  IndexArray kv_lens;     // Optional when kv_offsets is given.
  IndexArray kv_offsets;  // Optional.
  int32_t num_prefixes = 0;
  const int32_t* prefix_offsets = nullptr;
  const int32_t* prefix_lens = nullptr;
  const int32_t* tree_lens = nullptr;
  const int32_t* span_offsets = nullptr;

  MaskArrays masks{};
  int64_t tree_mask_rows = 0;
  int64_t num_spans = 0;

  uint64_t* status = nullptr;
};

struct RunParams {
  Problem problem;
  Workspace workspace;

  int32_t num_tokens = 0;
  int32_t q_dim = 0;  // Values of a head in `q`.
  Rows q;
  Rows q_rope;  // Optional: the values of Q from q_dim on.
  Scales q_scale;

  KvView kv;
  PageTable table;
  Rows block_indices;
  const float* alibi_slopes = nullptr;

  Output out;
  bool keep_padding = false;
  bool prefill_leads = false;  // It is launched before decode, and only one of them has work.
  uint64_t* status = nullptr;

  Rows index_lens;  // Optional.
  KvView extra_kv;
  PageTable extra_table;

  // Whether the workspace holds a schedule that this run can follow. If not, kernels do no work,
  // and the finish kernel reports why.
  ATTN_HD bool can_follow(const Header& header) const {
    return header.signature == workspace.signature && header.token_end >= 0 &&
           header.token_end <= num_tokens;
  }
};

}  // namespace attn
