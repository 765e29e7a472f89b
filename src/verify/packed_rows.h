// Packed latent rows, by their definition in docs/api.md and with no kernel's code.
#pragma once

#include "attn/attn.h"

#include <span>

namespace attn::test {

// A slot of a packed cache on the host.
struct PackedSlot {
  attn_row_format format;
  uint8_t* page;
  int32_t page_size;
  int32_t token;

  void load(std::span<double> row) const;
  // With the scales that a write would choose, times `slack`.
  void store(std::span<const double> row, double slack = 1) const;
};

}  // namespace attn::test
