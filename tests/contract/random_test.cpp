// Every feature together, on the kernels that the library chooses itself.
#include "src/verify/random_case.h"

#include "tests/contract/test.h"

namespace attn::test {
namespace {

void expect_random_cases_right(Target& target, attn_phase phase, int count) {
  for (int seed = 0; seed < count; ++seed) {
    Case c = random_case(target, phase, seed);
    c.name = std::format("seed {}", seed);
    expect_right(target, c);
  }
}

ATTN_TEST(decode_batches) {
  expect_random_cases_right(target, ATTN_PHASE_DECODE, repetitions(target, 100, 150));
}

ATTN_TEST(prefill_and_mixed_batches) {
  expect_random_cases_right(target, ATTN_PHASE_PREFILL, repetitions(target, 100, 100));
}

// Kernels go wrong at the sizes that are not round.
ATTN_TEST_THAT_RUNS(kOnce, cases_have_odd_unequal_and_large_head_sizes) {
  int odd_with_padding = 0;
  int wider_values = 0;
  int large = 0;
  for (int seed = 0; seed < 1000; ++seed) {
    const Case c = random_case(target, ATTN_PHASE_DECODE, seed);
    odd_with_padding += c.plan.dim_v % 4 != 0 && c.layout.rows_after > 0 ? 1 : 0;
    wider_values += c.plan.dim_v > c.plan.dim_qk ? 1 : 0;
    large += c.plan.dim_qk > 576 ? 1 : 0;
  }
  assert_true(odd_with_padding > 50 && wider_values > 30 && large > 3);
}

}  // namespace
}  // namespace attn::test
