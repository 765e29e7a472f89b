// Ends a row's online softmax. Logits here are in base 2.
#pragma once

#include "kernels/common/convert.h"
#include "kernels/common/mask.h"
#include "kernels/common/views.h"

namespace attn {

// 2^x for x <= 0, in one instruction on a GPU.
ATTN_HD float weight_of(float x) {
#ifdef __CUDA_ARCH__
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
#else
  return exp2f(x);
#endif
}

// A sink as it is stored. Reading one does not wait for the load.
ATTN_HD uint32_t sink_bits(const Sinks& sinks, int q_head) {
  if (sinks.data == nullptr) return 0;
  return sinks.dtype == ATTN_DTYPE_BF16 ? static_cast<const uint16_t*>(sinks.data)[q_head]
                                        : bits_of(static_cast<const float*>(sinks.data)[q_head]);
}

// -inf when there are no sinks.
ATTN_HD float sink_from_bits(const Sinks& sinks, uint32_t bits) {
  const float sink = float_from_bits(sinks.dtype == ATTN_DTYPE_BF16 ? bits << 16 : bits);
  return sinks.data == nullptr ? -INFINITY : kLog2e * sink;
}

ATTN_HD float sink_log2(const Sinks& sinks, int q_head) {
  return sink_from_bits(sinks, sink_bits(sinks, q_head));
}

struct RowEnd {
  float factor;  // Normalises the accumulator. 0 for a row that saw nothing.
  float lse2;
};

// `sum` is the row's sum of 2^(x - max2), and `max2` is -inf if the row saw nothing.
ATTN_HD RowEnd end_row(float max2, float sum, float sink2) {
  // Measure from the larger of the maximum and the sink, so that nothing overflows.
  const bool sink_leads = sink2 > max2;
  const float smaller = weight_of(-fabsf(sink2 - max2));
  const float own = sink_leads ? smaller : 1.0F;
  const float total = sum * own + (sink_leads ? 1.0F : smaller);
  const float top = sink_leads ? sink2 : max2;
#ifdef __CUDA_ARCH__
  const RowEnd end{__fdividef(own, total), top + __log2f(total)};
#else
  const RowEnd end{own / total, top + log2f(total)};
#endif
  const bool blind = max2 == -INFINITY || sum == 0;
  return {blind ? 0 : end.factor, blind ? sink2 : end.lse2};
}

}  // namespace attn
