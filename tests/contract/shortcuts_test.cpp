// Plans and batches for which a GPU takes a faster way. All ways give the same results.
#include "tests/contract/paths.h"

namespace attn::test {
namespace {

ATTN_TEST_THAT_RUNS(kUnsanitized, drafts_of_any_length_share_a_batch) {
  for (const int32_t dim : {96, 128, 192, 256}) {
    for (const int32_t longest : {4, 5, 10}) {
      for (const int32_t multiprocessors : {3, 132}) {
        Case c{.name = std::format("size {}, {} queries, {} SMs", dim, longest, multiprocessors),
               .requests = {{longest, 700}, {1, 130}, {0, 9}, {2, 0}, {longest, longest}, {3, 333}},
               .sinks = ATTN_DTYPE_F32,
               .multiprocessors = multiprocessors};
        c.plan.q_heads = 24;
        c.plan.dim_qk = dim;
        c.plan.dim_v = dim == 192 ? 128 : dim;
        c.plan.scale = 0.1F;
        c.plan.window = longest == 5 ? 200 : 0;
        expect_right(target, c);
        c.plan.max_query_len = c.plan.max_tokens = longest;
        c.requests = {{1, 700}};
        expect_right(target, c);
      }
    }
  }
}

ATTN_TEST_THAT_RUNS(kUnsanitized, many_tokens_choose_whole_blocks) {
  for (const attn_dtype dtype : {attn_dtype{ATTN_DTYPE_BF16}, target.fp8()}) {
    for (const auto& [dim, top_k] : {std::pair{128, 3}, {128, 90}, {96, 3}}) {
      Case c{.name = std::format("size {}, {} blocks", dim, top_k),
             .requests = {{19, 50 + 100 * top_k}, {2, 0}, {40, 40}},
             .multiprocessors = 2};
      c.plan.dim_qk = dim;
      c.plan.page_size = c.plan.block_size = 64;
      c.plan.top_k = top_k;
      expect_right(target, with_types(c, ATTN_DTYPE_BF16, dtype));
    }
  }
}

ATTN_TEST(short_requests_end_anywhere_in_a_tile) {
  Case c;
  c.plan.q_heads = 2;
  c.plan.dim_qk = 64;
  c.plan.causal = 0;
  c.plan.page_size = 0;
  for (const int32_t keys : {33, 64, 65, 96, 97, 128, 129, 192, 224, 225})
    c.requests.push_back({std::min(keys, 128), keys});
  expect_right(target, c);
}

// Each jump overflows the weights that the keys before it would suggest.
ATTN_TEST_THAT_RUNS(kUnsanitized, fp8_logits_may_jump_late) {
  for (const int32_t dim : {64, 128}) {
    for (const double jump : {4.0, 12.0, 100.0}) {
      Case c{.name = std::format("size {}, jumps of {}", dim, jump),
             .requests = {{70, 1000}},
             .multiprocessors = 1};
      c.plan.dim_qk = dim;
      c.plan.scale = 1;
      c.q = [](Element e) { return e.d == 0 ? 1 : 0; };
      c.k = [jump](Element e) { return e.d == 0 ? jump * std::floor(e.token / 400.0) : 0; };
      expect_right(target, with_types(c, target.fp8(), target.fp8()));
    }
  }
}

}  // namespace
}  // namespace attn::test
