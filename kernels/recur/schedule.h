// Checks a batch's lengths, and notes them in the workspace for all layers.
#pragma once

#include "kernels/common/fault.h"
#include "kernels/recur/chunks.h"

namespace attn::recur {

// Returns whether the request has tokens.
ATTN_HD bool schedule_request(const ScheduleParams& p, int32_t r) {
  const int64_t begin = p.q_offsets[r];
  const int64_t end = p.q_offsets[r + 1];
  const int64_t kv_len = p.kv_lens ? p.kv_lens[r] : INT64_MAX;
  Entry entry{};
  if (begin < 0 || end < begin || end > p.problem.max_tokens) {
    report_fault(p.status, ATTN_FAULT_OFFSETS, r);
  } else if (end - begin > p.problem.max_query_len) {
    report_fault(p.status, ATTN_FAULT_QUERY_LEN, r);
  } else if (kv_len < 0) {
    report_fault(p.status, ATTN_FAULT_KV_LEN, r);
  } else {
    entry = {static_cast<int32_t>(begin), static_cast<int32_t>(end - begin), kv_len <= end - begin};
  }
  p.workspace.entries[r] = entry;
  return entry.tokens > 0;
}

// After schedule_request. Returns whether the request is long enough for chunks.
ATTN_HD bool place_chunks(const ScheduleParams& p, int32_t r) {
  const Entry entry = p.workspace.entries[r];
  if (p.workspace.long_requests == nullptr || entry.tokens < kMinChunkedTokens) return false;
  if (p.workspace.chunks == nullptr) return true;
  ATTN_ROLLED
  for (int32_t n = 0; n * kChunkTokens < entry.tokens; ++n)
    p.workspace.chunk_owners[chunks_before(entry.begin) + n] = r;
  return true;
}

ATTN_HD void write_header(const ScheduleParams& p, int32_t requests, int32_t long_requests = 0) {
  const int64_t end = p.q_offsets[p.num_requests];
  const bool sound = end >= 0 && end <= p.problem.max_tokens;
  *p.workspace.header = {p.workspace.signature, requests,
                         sound ? static_cast<int32_t>(end) : INT32_MAX, long_requests};
}

}  // namespace attn::recur
