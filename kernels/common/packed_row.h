// The packed formats of a row: FP8 codes in groups that have a scale each, and then any values in
// bf16. docs/api.md gives their bytes.
#pragma once

#include "kernels/common/convert.h"
#include "kernels/common/views.h"

namespace attn {

struct PackedFormat {
  static constexpr int kDimV = 512;  // Of MLA's formats.
  static constexpr int kMaxGroup = 128;

  int32_t codes;
  int32_t group;
  int32_t wide;       // The values in bf16.
  bool scales_apart;  // They lie at the end of the page, and not in the row.
  bool exponents;     // A scale is a byte that holds one, and not a float.

  ATTN_HD constexpr int32_t dim() const { return codes + wide; }
  ATTN_HD constexpr int32_t groups() const { return codes / group; }
  ATTN_HD constexpr int32_t scale_bytes() const { return exponents ? 8 : 4 * groups(); }
  ATTN_HD constexpr int32_t wide_offset() const {
    return codes + (scales_apart ? 0 : scale_bytes());
  }
  ATTN_HD constexpr int32_t token_stride() const { return wide_offset() + 2 * wide; }

  // From a row to its scales.
  ATTN_HD constexpr int32_t scales_offset(int32_t page_tokens, int32_t token) const {
    return scales_apart ? (page_tokens - token) * token_stride() + token * scale_bytes() : codes;
  }

  // A power of two that brings magnitudes up to `largest` within FP8's range.
  ATTN_HD float scale_for(float largest) const {
    constexpr float kLargestCode = 448;
    constexpr float kFloor = 1e-4F;
    constexpr uint32_t kMantissa = (1U << 23) - 1;
    const float least = scales_apart ? fmaxf(largest, kFloor) / kLargestCode
                                     : fmaxf(largest / kLargestCode, kFloor);
    return float_from_bits((bits_of(least) + kMantissa) & ~kMantissa);
  }
};

ATTN_HD constexpr PackedFormat packed_format(attn_row_format format) {
  if (format == ATTN_ROW_PACKED_656) return {512, 128, 64, false, false};
  if (format == ATTN_ROW_PACKED_584) return {448, 64, 64, true, true};
  return {128, 128, 0, true, false};
}

// One row of a packed cache. A run of values lies within one group.
class PackedRow {
 public:
  PackedRow() = default;
  ATTN_HD PackedRow(PackedFormat format, const KvView& kv, Slot slot)
      : format_(format),
        row_(kv.k.at(slot, 0)),
        scales_(row_ + format.scales_offset(kv.page_tokens, slot.token)) {}

  ATTN_HD float scale(int32_t group) const {
    return format_.exponents ? float_from_bits(uint32_t{load_as<uint8_t>(scales_ + group)} << 23)
                             : load_as<float>(scales_ + 4 * int64_t{group});
  }

  // Real values from i on.
  template <int kCount>
  ATTN_HD void load(int32_t i, float (&values)[kCount]) const {
    if (i >= format_.codes) return load_values(wide(), ATTN_DTYPE_BF16, i - format_.codes, values);
    load_values(row_, ATTN_DTYPE_E4M3, i, values);
    const float factor = scale(i / format_.group);
    for (float& value : values) value *= factor;
  }

  // `scale` is that of their group, if they have one.
  template <int kCount>
  ATTN_HD void store(int32_t i, float (&values)[kCount], float scale) const {
    if (i >= format_.codes) return store_values(wide(), ATTN_DTYPE_BF16, i - format_.codes, values);
    for (float& value : values) value /= scale;
    store_values(row_, ATTN_DTYPE_E4M3, i, values);
    if (i % format_.group != 0) return;
    const int32_t group = i / format_.group;
    if (!format_.exponents) return store_as(scales_ + 4 * int64_t{group}, scale);
    store_as(scales_ + group, static_cast<uint8_t>(bits_of(scale) >> 23));
    if (group == 0) store_as(scales_ + format_.groups(), uint8_t{0});  // The spare byte.
  }

 private:
  ATTN_HD char* wide() const { return row_ + format_.wide_offset(); }

  PackedFormat format_{};
  char* row_ = nullptr;
  char* scales_ = nullptr;
};

}  // namespace attn
