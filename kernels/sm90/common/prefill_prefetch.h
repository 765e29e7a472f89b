// Fetches the prefill kernel's code and its first items. A run's first kernel does that.
#pragma once

#include "kernels/common/code_prefetch.h"
#include "kernels/common/params.h"

namespace attn::sm90 {

constexpr int kPrefillCodeBytes = 208 << 10;

ATTN_DEVICE void prefetch_for_prefill(const Workspace& ws, const Header& header, const char* code) {
  const int thread = spread_thread();
  prefetch_code(code, kPrefillCodeBytes);
  prefetch_line(ws.prefill_items + thread,
                thread < lesser(header.prefill_items, ws.prefill.workers));
}

}  // namespace attn::sm90
