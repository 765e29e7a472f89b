// Which rows of a sparse tile hold a key that the query sees. The others are padding, or masked.
#pragma once

#include "kernels/sm90/common/scores.h"
#include "kernels/sm90/mla/shape.h"

namespace attn::sm90::mla {

// A byte for each row, in the order of an accumulator's columns, so that a thread has its own in
// one load.
class alignas(16) ListedRows {
 public:
  ATTN_DEVICE void set(int row, bool listed) {
    flags_[row % 8 / 2 * kOwnColumns + row / 8 * 2 + row % 2] = listed ? 0xFF : 0;
  }

  ATTN_DEVICE uint4 read() const { return reinterpret_cast<const uint4*>(flags_)[lane_id() % 4]; }

  // `flags` are what `read` gave.
  ATTN_DEVICE static void mask(float (&s)[kKeys / 2], uint4 flags) {
    if (__all_sync(kAllLanes, (flags.x & flags.y & flags.z & flags.w) == ~0U)) return;
    const uint32_t words[] = {flags.x, flags.y, flags.z, flags.w};
#pragma unroll
    for (int n = 0; n < kOwnColumns; ++n) {
      if ((words[n / 4] >> n % 4 * 8 & 1) == 0) s[in_half(n, 0)] = s[in_half(n, 1)] = -INFINITY;
    }
  }

 private:
  static constexpr int kOwnColumns = kKeys / 4;

  uint8_t flags_[kKeys];
};

}  // namespace attn::sm90::mla
