// Which requests are cut into chunks, and where their chunks lie in the workspace.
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
  return p.workspace.chunks != nullptr && request.tokens >= kMinChunkedTokens &&
         !request.is_draft && request.slot != kNoSlot;
}

// Chunk n of the request. A head's chunks lie end to end.
ATTN_HD char* chunk_at(const RunParams& p, const Request& request, int32_t head, int32_t n) {
  const int64_t place =
      int64_t{head} * chunks_before(p.problem.max_tokens) + chunks_before(request.begin) + n;
  return p.workspace.chunks + place * kChunkBytes;
}

}  // namespace attn::recur
