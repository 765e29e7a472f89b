// What the kernels of the gated delta rule are given. The core has checked every extent here, and
// strides count bytes.
#pragma once

#include "kernels/common/views.h"

namespace attn::recur {

constexpr int kConvWidth = 4;
constexpr int kConvHistory = kConvWidth - 1;

// A validated attn_recur_desc.
struct Problem {
  int32_t k_heads = 0;
  int32_t v_heads = 0;
  Divisor group;  // Value heads for each key head.
  int32_t dim_k = 0;
  int32_t dim_v = 0;
  attn_dtype dtype = 0;
  attn_dtype state_dtype = 0;
  int32_t max_requests = 0;
  int32_t max_tokens = 0;
  int32_t max_query_len = 0;
  int32_t max_draft_len = 0;
  float gate_bound = 0;
  float scale = 0;
  float norm_eps = 0;
  bool convolves = false;
  bool channel_gates = false;

  // The convolution's channels are all of q, all of k, and then all of v.
  ATTN_HD int32_t first_k_channel() const { return k_heads * dim_k; }
  ATTN_HD int32_t first_v_channel() const { return 2 * k_heads * dim_k; }
  ATTN_HD int32_t channels() const { return first_v_channel() + v_heads * dim_v; }
};

// ---- The workspace, which attn_schedule fills ----

struct alignas(16) Header {
  uint64_t signature;
  int32_t requests;       // One past the last request that has tokens.
  int32_t padding_begin;  // The first row after the batch.
  int32_t long_requests;
};

// A request that is at fault has no tokens.
struct alignas(16) Entry {
  int32_t begin;
  int32_t tokens;
  int32_t is_new;
};

constexpr int kTicketsPerHead = 2;  // For its q and for its k.

struct Workspace {
  uint64_t signature = 0;
  Header* header = nullptr;
  Entry* entries = nullptr;  // [max_requests]
  // [max_requests, k_heads, kTicketsPerHead]: counts the blocks that have read those conv rows.
  // Zero between calls.
  int32_t* tickets = nullptr;

  // Only in a plan with a prefill kernel: see chunks.h.
  int32_t* long_requests = nullptr;  // [max_requests], in any order.
  // Only where that kernel keeps its chunks here.
  int32_t* chunk_owners = nullptr;  // The request of each place that is in use. Others are stale.
  char* chunks = nullptr;
};

struct ScheduleParams {
  Problem problem;
  Workspace workspace;
  int32_t num_requests = 0;
  IndexArray q_offsets;
  IndexArray kv_lens;  // Optional.
  uint64_t* status = nullptr;
};

// ---- A run ----

struct StateView {
  Rows recurrent;  // [slots, v_heads, dim_v * dim_k]
  char* conv = nullptr;
  int64_t conv_slot_stride = 0;
  uint32_t conv_row_stride = 0;
  uint32_t conv_channel_stride = 0;
  int32_t first_slot = 0;
  int32_t num_slots = 0;

  ATTN_HD char* conv_at(int32_t slot, int32_t row, int32_t channel) const {
    return conv + static_cast<uint32_t>(slot) * conv_slot_stride +
           static_cast<uint32_t>(row) * uint64_t{conv_row_stride} +
           static_cast<uint32_t>(channel) * uint64_t{conv_channel_stride};
  }
};

// A packed array of bf16, fp16 or fp32 values.
struct Weights {
  const char* data = nullptr;
  attn_dtype dtype = 0;

  ATTN_HD const char* at(int32_t index) const {
    return data + int64_t{index} * (dtype == ATTN_DTYPE_F32 ? 4 : 2);
  }
};

struct RunParams {
  Problem problem;
  Workspace workspace;
  int32_t num_requests = 0;
  int32_t num_tokens = 0;
  bool keep_padding = false;
  bool has_drafts = false;
  bool drafts_apart = false;  // In draft_state. Otherwise they are in columns.
  IndexArray slots;
  int32_t slots_stride = 0;
  StateView state;
  Rows q, k, v, a, b, out;
  Weights a_log, dt_bias, conv_weight;
  uint64_t* status = nullptr;

  const uint8_t* is_draft = nullptr;  // Optional.
  const int32_t* accepted = nullptr;  // For drafts in columns.
  const int32_t* parents = nullptr;   // Optional, for drafts apart.
  StateView draft_state;              // For drafts apart.

  ATTN_HD int64_t slot_at(int32_t request, int32_t column) const {
    return slots[int64_t{request} * slots_stride + column];
  }

  ATTN_HD int32_t* tickets_of(int32_t request, int32_t k_head) const {
    return workspace.tickets + (int64_t{request} * problem.k_heads + k_head) * kTicketsPerHead;
  }
};

}  // namespace attn::recur
