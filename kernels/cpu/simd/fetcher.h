// Spreads the fetching of the rows ahead evenly over the work on a tile. A core has few misses in
// flight, so a burst would stall it, and then leave memory idle while it computes.
#pragma once

#include "kernels/cpu/simd/vec.h"

namespace attn::cpu::ATTN_SIMD {

class Fetcher {
 public:
  // The work reads each value of `tile` `passes` times.
  Fetcher(const TileRows& tile, int passes)
      : rows_(tile.ahead.bytes > 0 ? tile.ahead.rows : tile.rows),
        row_end_(tile.ahead.bytes > 0 ? tile.ahead.bytes << kFraction : 1),
        per_value_((tile.ahead.bytes << kFraction) / (tile.dim * passes)) {}

  // Keeps pace with the reading of kValues values.
  template <class Type, int kValues>
  [[gnu::always_inline]] void follow() {
    constexpr int kLines = (kValues * Type::kBytes + kLineBytes - 1) / kLineBytes;
    ATTN_UNROLL for (int line = 0; line < kLines; ++line) {
      fetch_line(*rows_ + (offset_ >> kFraction));
      offset_ += per_value_ * (kValues / kLines);
      if (offset_ >= row_end_) [[unlikely]] {
        offset_ -= row_end_;
        ++rows_;
      }
    }
  }

 private:
  static constexpr int kFraction = 8;  // Bits after the point, in the counts of bytes below.

  const char* const* rows_;
  ptrdiff_t row_end_;
  ptrdiff_t per_value_;
  ptrdiff_t offset_ = 0;
};

}  // namespace attn::cpu::ATTN_SIMD
