// The contract's measure of the gated delta rule's error, and its bound.
#pragma once

#include "attn/attn.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace attn::test {

inline double bound_of(attn_dtype dtype) {
  return dtype == ATTN_DTYPE_BF16 ? 5e-3 : dtype == ATTN_DTYPE_F16 ? 1e-3 : 5e-5;
}

// Infinite unless both have NaN in the same places.
inline double relative_error(const std::vector<double>& got, const std::vector<double>& want,
                             double least_norm = 0) {
  double errors = 0;
  double squares = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    if (std::isnan(got[i]) != std::isnan(want[i])) return INFINITY;
    if (std::isnan(want[i])) continue;
    errors += (got[i] - want[i]) * (got[i] - want[i]);
    squares += want[i] * want[i];
  }
  return errors == 0 ? 0 : std::sqrt(errors) / std::max(std::sqrt(squares), least_norm);
}

}  // namespace attn::test
