// The gated delta rule on tensor cores. A chunk of 16 tokens acts on a state S like this, where
// k(t, s) is key s after the decays of the tokens from s + 1 to t:
//
//   r[t] = beta[t] * (v[t] - S k(t, before the chunk)[t])     what the old state lacks
//   u    = solve r                                            less what earlier tokens add
//   o[t] = S q(t, before the chunk)[t] + sum over s <= t of (q[t] . k(t, s)) u[s]
//   S    = S diag(decay) + sum over s of u[s] k(last, s)^T
//
// Products are in fp16, as bf16 would miss the accuracy bound.
#pragma once

#include "kernels/recur/request.h"

namespace attn::recur {

constexpr int kChunkTokens = 16;
constexpr int kChunkDim = 128;
constexpr int kChunkBytes = 19072;  // What the workspace holds of one, for one value head.
// A shorter request goes token by token. For batch invariance this must not depend on the plan.
constexpr int kMinChunkedTokens = 64;

// Places that grow this fast with the first row leave room for each request's last, short chunk.
ATTN_HD int32_t chunks_before(int32_t row) {
  return static_cast<int32_t>(int64_t{row} * (kMinChunkedTokens / kChunkTokens + 1) /
                              kMinChunkedTokens);
}

ATTN_HD bool is_chunked(const RunParams& p, const Request& request) {
  return p.workspace.long_requests != nullptr && request.tokens >= kMinChunkedTokens &&
         !request.is_draft && request.slot != kNoSlot;
}

ATTN_HD int32_t most_long_requests(const RunParams& p) {
  return lesser(p.num_requests, lesser(p.num_tokens, p.problem.max_tokens) / kMinChunkedTokens);
}

// Chunk n of the request. A head's chunks lie end to end.
ATTN_HD char* chunk_at(const RunParams& p, const Request& request, int32_t head, int32_t n) {
  const int64_t place =
      int64_t{head} * chunks_before(p.problem.max_tokens) + chunks_before(request.begin) + n;
  return p.workspace.chunks + place * kChunkBytes;
}

}  // namespace attn::recur
