// A weighted sum of partial results.
#pragma once

#include "kernels/common/output.h"

namespace attn {

// Four values of a row, blended from some of its partial results.
struct Blend {
  float max2 = -INFINITY;
  float sum = 0;
  Float4 values{};

  ATTN_HD void add(float weight, Float4 more) {
    values = {fmaf(weight, more.x, values.x), fmaf(weight, more.y, values.y),
              fmaf(weight, more.z, values.z), fmaf(weight, more.w, values.w)};
  }

  // Measures from `top`, which is at least max2.
  ATTN_HD void rebase(float top) {
    const float factor = max2 == top ? 1.0F : weight_of(max2 - top);
    max2 = top;
    sum *= factor;
    values = scaled(factor);
  }

  ATTN_HD Float4 scaled(float factor) const {
    return {values.x * factor, values.y * factor, values.z * factor, values.w * factor};
  }
};

}  // namespace attn
