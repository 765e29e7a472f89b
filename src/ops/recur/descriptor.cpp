#include "src/ops/recur/descriptor.h"

#include "kernels/common/problem.h"
#include "kernels/cpu/recur/recur.h"
#include "kernels/portable/recur/kernels.h"
#include "kernels/sm90/recur/launch.h"
#include "src/core/require.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace attn::recur {
namespace {

constexpr int32_t kMaxDraftLen = 256;  // max_requests times as many slots fit in 32 bits.
constexpr float kDefaultNormEps = 1e-6F;

void resolve_sizes(attn_recur_desc& d) {
  size_field("v_heads", d.v_heads, 1, kMaxRecurHeads);
  d.k_heads = size_or("k_heads", d.k_heads, d.v_heads);
  require(d.v_heads % d.k_heads == 0, "k_heads is ", d.k_heads,
          ", but must divide v_heads, which is ", d.v_heads);
  size_field("dim_k", d.dim_k, 1, kMaxRecurHeadSize);
  d.dim_v = size_or("dim_v", d.dim_v, d.dim_k, kMaxRecurHeadSize);
  size_field("max_requests", d.max_requests, 1, kMaxRequests);
  size_field("max_tokens", d.max_tokens, 1, kMaxQueryRows / d.v_heads);
  d.max_query_len = std::min(size_or("max_query_len", d.max_query_len, d.max_tokens), d.max_tokens);
  size_or("max_draft_len", d.max_draft_len, 0, kMaxDraftLen);
  if (size_or("conv_width", d.conv_width, kConvWidth) != kConvWidth) {
    fail(ATTN_ERROR_UNSUPPORTED, "conv_width is ", d.conv_width, ", but must be ", kConvWidth,
         ", or 0 for inputs that have been convolved");
  }
}

attn_recur_desc resolved(attn_recur_desc d) {
  require_reserved(d.reserved);
  resolve_sizes(d);
  d.dtype = dtype_field("dtype", d.dtype, ATTN_DTYPE_BF16, kFloatTypes);
  d.state_dtype = dtype_field("state_dtype", d.state_dtype, ATTN_DTYPE_F32, kFloatTypes);
  switch_field("channel_gates", d.channel_gates);
  switch_field("batch_invariant", d.batch_invariant);
  require_factor("gate_bound", d.gate_bound);
  require_factor("scale", d.scale);
  require_factor("norm_eps", d.norm_eps);
  if (d.scale == 0) d.scale = static_cast<float>(1 / std::sqrt(d.dim_k));
  if (d.norm_eps == 0) d.norm_eps = kDefaultNormEps;
  return d;
}

Problem make_problem(const attn_recur_desc& d) {
  return {.k_heads = d.k_heads,
          .v_heads = d.v_heads,
          .group = Divisor(d.v_heads / d.k_heads),
          .dim_k = d.dim_k,
          .dim_v = d.dim_v,
          .dtype = d.dtype,
          .state_dtype = d.state_dtype,
          .max_requests = d.max_requests,
          .max_tokens = d.max_tokens,
          .max_query_len = d.max_query_len,
          .max_draft_len = d.max_draft_len,
          .gate_bound = d.gate_bound,
          .scale = d.scale,
          .norm_eps = d.norm_eps,
          .convolves = d.conv_width > 0,
          .channel_gates = d.channel_gates == 1};
}

}  // namespace

std::span<const RecurKernel* const> kernels() {
  static constexpr std::array kKernels = {&kPortableKernel, &kHipKernel,  &kCpuKernel,
                                          &kSm90Kernel,     &kSm90Chunks, &kPortableChunks,
                                          &kHipChunks};
  return kKernels;
}

Choice::Choice(const Backend& backend, const attn_recur_desc& given)
    : desc_(resolved(given)),
      problem_(make_problem(desc_)),
      selection_(backend, kernels(), problem_) {
  // A decode kernel takes any request, so a plan can do without a prefill kernel.
  const auto choose = [&](attn_phase role, const char* name, const char* variable) {
    const Selection::Request request = selection_.request(role, name, variable);
    const bool required = role == ATTN_PHASE_DECODE || request.named != nullptr;
    const Judgement* chosen = selection_.choose(request, required);
    return chosen != nullptr ? chosen->kernel->name : nullptr;
  };
  desc_.decode_kernel = choose(ATTN_PHASE_DECODE, given.decode_kernel, "ATTN_RECUR_DECODE_KERNEL");
  desc_.prefill_kernel =
      choose(ATTN_PHASE_PREFILL, given.prefill_kernel, "ATTN_RECUR_PREFILL_KERNEL");
}

}  // namespace attn::recur
