// What the tests of attn_recur share.
#pragma once

#include "src/verify/recur/layer.h"
#include "tests/contract/test.h"

namespace attn::test {

// Compares a downloaded step with the reference.
inline void expect_step_right(RecurLayer& layer) {
  const RecurVerdict verdict = verify(layer);
  expect(verdict.problems.empty(),
         std::format("error {:.1e}, tolerance {:.0e}\n", verdict.error, verdict.tolerance) +
             describe(layer.spec) + verdict.problems);
}

inline void step_and_expect_right(RecurLayer& layer) {
  layer.step();
  expect_step_right(layer);
  expect(layer.status.take().kind == ATTN_FAULT_NONE, "a fault was reported");
}

inline void expect_right(Target& target, const RecurCase& c) {
  variant(c.name, [&] {
    RecurLayer layer(target, c);
    step_and_expect_right(layer);
  });
}

// Decode, new and continued prompts, those shorter than the convolution, and requests that are
// skipped or empty.
inline std::vector<RecurRequest> mixed_requests(const Target& target) {
  const int32_t prompt = target.emulated() ? 6 : 70;
  return {{1}, {prompt, true}, {0}, {1, true}, {2}, {.tokens = 3, .skipped = true}, {prompt + 1}};
}

// Small heads, for tests whose subject is not the arithmetic. Several blocks still share each head.
inline RecurCase small_case(std::vector<RecurRequest> requests) {
  RecurCase c{.requests = std::move(requests)};
  c.plan.dim_k = 16;
  c.plan.dim_v = 40;
  return c;
}

inline RecurCase as_kda(RecurCase c) {
  c.name += " KDA";
  c.plan.k_heads = c.plan.v_heads = 2;
  c.plan.channel_gates = 1;
  c.conv_weight_dtype = ATTN_DTYPE_F32;
  return c;
}

}  // namespace attn::test
