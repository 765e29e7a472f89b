// Many seeded random cases of the gated delta rule on each of its kernels, against float64.
#include <cstdio>

#include "src/verify/recur/ladder.h"

#include "tests/contract/recur_fixture.h"
#include "tests/stress/stress.h"

namespace attn::test {
namespace {

ATTN_TEST(random_cases_on_every_kernel) {
  constexpr int32_t kLongestRequest = 200;
  const int first = setting("ATTN_STRESS_SEED", 0);
  const int count =
      setting("ATTN_STRESS_CASES", target.sanitized() ? 20 : repetitions(target, 2000, 100));
  for (const attn_kernel_info& kernel : recur_kernels_of(target)) {
    for (int seed = first; seed < first + count; ++seed) {
      // The contract's tests have the low seeds.
      RecurCase c = random_recur_case(~static_cast<uint64_t>(seed), kLongestRequest);
      c.name = std::format("{}, with ATTN_STRESS_SEED={} ATTN_STRESS_CASES=1", kernel.name, seed);
      assign_kernel(kernel, c);
      expect_right(target, c);
    }
    std::printf("      %-18s %6d cases\n", kernel.name, count);
  }
}

}  // namespace
}  // namespace attn::test
