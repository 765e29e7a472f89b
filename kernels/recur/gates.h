// The functions of single values.
#pragma once

#include "kernels/recur/params.h"

#include <cmath>

namespace attn::recur {

constexpr float kLog2OfE = 1.44269504F;

// e^x, to within 2 + |1.2 x| ulps. A subnormal result may be 0.
ATTN_HD float rough_exp(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * kLog2OfE));
  return x;
#else
  return expf(x);
#endif
}

ATTN_HD float sigmoid(float x) { return rough_ratio(1, 1 + rough_exp(-x)); }

ATTN_HD float silu(float x) { return x * sigmoid(x); }

// Small results keep their relative accuracy, since a state adds up thousands of them.
ATTN_HD float softplus(float x) { return (x > 0 ? x : 0) + log1pf(rough_exp(-fabsf(x))); }

// exp(g). Near 1 the series rounds only once: a biased last bit would compound over a long memory.
ATTN_HD float decay_by_gate(float g) {
  constexpr float kSeriesLimit = -1.0F / 64;
  return g > kSeriesLimit ? 1 + g * (1 + g * (0.5F + g * (1.0F / 6))) : rough_exp(g);
}

// `rate` is exp(a_log), and `x` is a + dt_bias.
ATTN_HD float decay_of(const Problem& problem, float rate, float x) {
  return decay_by_gate(problem.gate_bound > 0 ? -problem.gate_bound * sigmoid(rate * x)
                                              : -rate * softplus(x));
}

// What q or k is multiplied by.
ATTN_HD float inverse_norm(const Problem& problem, float sum_of_squares) {
#ifdef __CUDA_ARCH__
  return rsqrtf(sum_of_squares + problem.norm_eps);
#else
  return 1 / sqrtf(sum_of_squares + problem.norm_eps);
#endif
}

}  // namespace attn::recur
