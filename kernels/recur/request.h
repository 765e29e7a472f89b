// Finds a request's slots in the caller's arrays, and checks them.
#pragma once

#include "kernels/common/fault.h"
#include "kernels/recur/params.h"

namespace attn::recur {

// How many requests of the scheduled batch a call serves.
ATTN_HD int32_t served_requests(const RunParams& p, const Header& header) {
  return header.signature == p.workspace.signature ? lesser(header.requests, p.num_requests) : 0;
}

ATTN_HD void report_header_fault(const RunParams& p, const Header& header) {
  if (header.signature != p.workspace.signature) {
    report_fault(p.status, ATTN_FAULT_WORKSPACE, 0);
  } else if (header.requests > p.num_requests) {
    report_fault(p.status, ATTN_FAULT_SLOT, p.num_requests);
  }
}

// The rows of the output to clear.
ATTN_HD Range padding_rows(const RunParams& p, const Header& header) {
  if (p.keep_padding || header.signature != p.workspace.signature) return {};
  return {lesser(header.padding_begin, p.num_tokens), p.num_tokens};
}

constexpr int32_t kNoSlot = -1;

struct Request {
  int32_t index = 0;
  int32_t begin = 0;       // Its first row.
  int32_t tokens = 0;      // 0 if it is at fault.
  int32_t slot = kNoSlot;  // Where its recurrent state starts. kNoSlot if it is skipped.
  int32_t conv_slot = 0;
  int32_t conv_row = 0;  // Of the oldest input that it needs.
  bool is_new = false;
  bool is_draft = false;
};

ATTN_HD bool stores_apart(const RunParams& p, const Request& request) {
  return p.drafts_apart && request.is_draft;
}

ATTN_HD Request read_request(const RunParams& p, int32_t r, const Entry& entry) {
  if (entry.tokens == 0) return {};
  Request request{.index = r, .begin = entry.begin, .is_new = entry.is_new != 0};
  const int64_t own = p.slot_at(r, 0);
  int64_t start = own;
  bool sound_draft = true;
  if (p.has_drafts && (p.is_draft == nullptr || p.is_draft[r] != 0)) {
    request.is_draft = true;
    const int32_t accepted = p.drafts_apart ? 1 : p.accepted[r];
    sound_draft = accepted >= 1 && greater(accepted, entry.tokens) <= p.problem.max_draft_len;
    request.conv_row = sound_draft ? accepted - 1 : 0;
    start = p.slot_at(r, request.conv_row);
  }

  // The rest of a skipped request's metadata may be stale.
  const bool skipped = lesser(own, start) < p.state.first_slot;
  attn_fault_kind fault = ATTN_FAULT_NONE;
  if (!skipped && greater(own, start) >= p.state.num_slots) fault = ATTN_FAULT_SLOT;
  if (!skipped && !sound_draft) fault = ATTN_FAULT_DRAFT;
  if (entry.begin + entry.tokens > p.num_tokens) fault = ATTN_FAULT_OFFSETS;
  if (fault != ATTN_FAULT_NONE) {
    report_fault(p.status, fault, r);
    return {};
  }
  request.tokens = entry.tokens;
  request.slot = skipped ? kNoSlot : static_cast<int32_t>(start);
  request.conv_slot = static_cast<int32_t>(own);
  return request;
}

// For a request that stores apart.
ATTN_HD int32_t draft_slot(const RunParams& p, const Request& request, int32_t token) {
  return request.index * p.problem.max_draft_len + token;
}

// The token that `token` follows. The inputs before a request's first token are -1, -2 and -3.
ATTN_HD int32_t parent_of(const RunParams& p, const Request& request, int32_t token) {
  if (!stores_apart(p, request) || p.parents == nullptr || token <= 0) return token - 1;
  const int32_t parent = p.parents[draft_slot(p, request, token)];
  if (parent >= 0 && parent < token) return parent;
  report_fault(p.status, ATTN_FAULT_DRAFT, request.index);
  return token - 1;
}

// Where a value head's state goes after `token`, or NULL.
ATTN_HD char* destination_of(const RunParams& p, const Request& request, int32_t token,
                             int32_t head) {
  if (stores_apart(p, request)) {
    return p.draft_state.recurrent.at(draft_slot(p, request, token), head);
  }
  int64_t slot = token == request.tokens - 1 ? request.slot : kNoSlot;
  if (request.is_draft) slot = p.slot_at(request.index, token);
  if (slot < p.state.first_slot) return nullptr;
  if (slot < p.state.num_slots) return p.state.recurrent.at(static_cast<int32_t>(slot), head);
  report_fault(p.status, ATTN_FAULT_SLOT, request.index);
  return nullptr;
}

}  // namespace attn::recur
