// Many seeded random cases of attn_select on each of its kernels, against float64.
#include <cstdio>

#include "src/verify/select/ladder.h"

#include "tests/contract/test.h"
#include "tests/stress/stress.h"

namespace attn::test {
namespace {

ATTN_TEST(random_cases_on_every_kernel) {
  const int first = setting("ATTN_STRESS_SEED", 0);
  const int count =
      setting("ATTN_STRESS_CASES", target.sanitized() ? 20 : repetitions(target, 500, 100));
  for (const attn_kernel_info& kernel : select_kernels_of(target)) {
    for (int seed = first; seed < first + count; ++seed) {
      // `attn check` has the low seeds.
      const SelectCase c = random_select_case_for(target, kernel, ~static_cast<uint64_t>(seed));
      variant(std::format("{}, with ATTN_STRESS_SEED={} ATTN_STRESS_CASES=1", kernel.name, seed),
              [&] {
                const std::string problems = problems_of(target, c);
                expect(problems.empty(), describe(c) + problems);
              });
    }
    std::printf("      %-18s %6d cases\n", kernel.name, count);
  }
}

}  // namespace
}  // namespace attn::test
