#include "src/verify/packed_rows.h"

#include "src/verify/numbers.h"

#include <algorithm>
#include <cmath>

namespace attn::test {
namespace {

constexpr int kExponentBias = 127;

struct Parts {
  int32_t codes;
  int32_t group;
  uint8_t* row;
  uint8_t* scales;
  uint8_t* wide;
};

Parts parts_of(const PackedSlot& slot) {
  const int64_t t = slot.token;
  if (slot.format == ATTN_ROW_PACKED_656) {
    uint8_t* const row = slot.page + 656 * t;
    return {512, 128, row, row + 512, row + 528};
  }
  if (slot.format == ATTN_ROW_PACKED_132) {
    uint8_t* const scales = slot.page + int64_t{128} * slot.page_size + 4 * t;
    return {128, 128, slot.page + 128 * t, scales, nullptr};
  }
  uint8_t* const row = slot.page + 576 * t;
  return {448, 64, row, slot.page + int64_t{576} * slot.page_size + 8 * t, row + 448};
}

}  // namespace

void PackedSlot::load(std::span<double> row) const {
  const Parts parts = parts_of(*this);
  for (int32_t i = 0; i < parts.codes; ++i) {
    const int32_t group = i / parts.group;
    const double scale = format != ATTN_ROW_PACKED_584
                             ? ref_load(parts.scales, ATTN_DTYPE_F32, group)
                             : std::ldexp(1, parts.scales[group] - kExponentBias);
    row[i] = scale * ref_load(parts.row, ATTN_DTYPE_E4M3, i);
  }
  for (int32_t i = parts.codes; i < std::ssize(row); ++i)
    row[i] = ref_load(parts.wide, ATTN_DTYPE_BF16, i - parts.codes);
}

void PackedSlot::store(std::span<const double> row, double slack) const {
  const Parts parts = parts_of(*this);
  const bool floats = format != ATTN_ROW_PACKED_584;
  if (!floats) parts.scales[7] = 0;
  for (int32_t first = 0; first < parts.codes; first += parts.group) {
    double largest = 0;
    for (const double value : row.subspan(first, parts.group))
      largest = std::max(largest, std::abs(value));
    const double least = format == ATTN_ROW_PACKED_656 ? std::max(largest / 448, 1e-4)
                                                       : std::max(largest, 1e-4) / 448;
    const double scale = slack * std::exp2(std::ceil(std::log2(least)));
    if (floats) {
      ref_store(parts.scales, ATTN_DTYPE_F32, first / parts.group, scale);
    } else {
      parts.scales[first / parts.group] = static_cast<uint8_t>(std::ilogb(scale) + kExponentBias);
    }
    for (int32_t i = first; i < first + parts.group; ++i)
      ref_store(parts.row, ATTN_DTYPE_E4M3, i, row[i] / scale);
  }
  for (int32_t i = parts.codes; parts.wide != nullptr && i < parts.codes + 64; ++i)
    ref_store(parts.wide, ATTN_DTYPE_BF16, i - parts.codes, i < std::ssize(row) ? row[i] : 0);
}

}  // namespace attn::test
