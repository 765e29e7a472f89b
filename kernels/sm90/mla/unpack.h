// What the widening loader adds for packed rows: their scales, and their panel of bf16 values.
#pragma once

#include "kernels/sm90/mla/row_finder.h"
#include "kernels/sm90/ptx/mma.h"

namespace attn::sm90::mla {

// The four lanes that share two rows each hold one word of their scales for a half of the tile.
template <class C>
class Unpacker {
 public:
  // With the row that this lane has found.
  ATTN_DEVICE void aim(const RunParams& p, Slot slot, const char* row) {
    row_ = row;
    scales_offset_ =
        kExponents && !slot.valid() ? 0 : C::format().scales_offset(p.kv.page_tokens, slot.token);
  }

  // Moves on to the half that was fetched last, and starts to read the scales of the next.
  template <bool kUpper>
  ATTN_DEVICE void fetch() {
    const int word = kExponents ? (kUpper ? 1 : 0) : (kUpper ? 2 : 0) + lane_id() / 2 % 2;
    scales_ = next_scales_;
    next_scales_ = load_as<uint32_t>(row_ + scales_offset_ + 4 * word);
    if (kUpper) upper_row_ = row_;
  }

  // Of the lane's row h, in this panel of the half.
  ATTN_DEVICE float scale(int panel, int h) const {
    const uint32_t word = from_lane(scales_, (lane_id() & ~3) + (kExponents ? 0 : panel & 2) + h);
    return __uint_as_float(kExponents ? (word >> 8 * panel & 0xFF) << 23 : word);
  }

  // Eight codes, as bf16.
  ATTN_DEVICE static uint4 values(uint2 codes, float scale) {
    const auto scaled = [scale](uint32_t halves) {
      return pack<ATTN_DTYPE_BF16>(scale * f16_to_float(static_cast<uint16_t>(halves)),
                                   scale * f16_to_float(static_cast<uint16_t>(halves >> 16)));
    };
    const uint4 exact = widen(codes);
    return {scaled(exact.x), scaled(exact.y), scaled(exact.z), scaled(exact.w)};
  }

  // Starts to copy the bf16 values of the upper half that was fetched last.
  ATTN_DEVICE void copy_wide(typename C::LatentTile& tile, Barrier& full) const {
    constexpr PackedFormat kFormat = C::format();
    if constexpr (C::kDimQk > kFormat.codes) {
      const int row = RowFinder<C, 2>::own_row();
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const int chunk = 2 * n + lane_id() / 2 % 2;
        copy_or_clear(shared_address(&tile) + C::LatentTile::offset(row, kFormat.codes / 8 + chunk),
                      upper_row_ + kFormat.wide_offset() + chunk * kChunk, true);
      }
      full.expect_copies();
    }
  }

 private:
  static constexpr bool kExponents = C::format().exponents;

  const char* row_;
  const char* upper_row_;
  int scales_offset_;
  uint32_t scales_;
  uint32_t next_scales_ = 0;
};

}  // namespace attn::sm90::mla
