// Contexts of a million tokens.
#include "tests/stress/stress.h"

namespace attn::test {
namespace {

constexpr int32_t kMillion = 1 << 20;

Case million_tokens(const Target& target, int32_t queries) {
  Case c{.name = std::format("{} queries", queries), .requests = {{queries, kMillion}, {1, 40}}};
  c.plan.q_heads = target.is_gpu() ? 4 : 2;
  c.plan.kv_heads = 1;
  c.plan.dim_qk = target.is_gpu() ? 128 : 16;
  return c;
}

ATTN_TEST_THAT_RUNS(kUnsanitized, decode_over_a_million_tokens) {
  Case c = million_tokens(target, 1);
  c.plan.page_size = 1;
  c.plan.kv_dtype = target.fp8();
  expect_right(target, c);
}

ATTN_TEST_THAT_RUNS(kUnsanitized, prefill_over_a_million_tokens) {
  expect_right(target, million_tokens(target, 200));
}

}  // namespace
}  // namespace attn::test
