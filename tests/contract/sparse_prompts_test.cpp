// Prompts in a block-sparse plan, whose pairs of a token and a block Hopper sorts by block.
#include "tests/contract/paths.h"

namespace attn::test {
namespace {

Case prompts(std::string name, std::vector<Request> requests) {
  Case c{.name = std::move(name), .requests = std::move(requests)};
  c.plan.page_size = c.plan.block_size = 128;
  c.plan.top_k = 4;
  return c;
}

// Those of 127 queries, and of 128 over 65 blocks, stay with the decode kernel.
ATTN_TEST(share_a_batch_with_other_requests) {
  Case c = prompts("mixed", {{1, 700}, {128, 1000}, {127, 300}, {0, 9}, {130, 0}, {140, 60}});
  c.requests.insert(c.requests.end(), {{128, 64 * 128}, {128, 64 * 128 + 1}, {3, 200}});
  c.layout.rows_before = 3;
  c.layout.rows_after = 20;
  c.sinks = ATTN_DTYPE_BF16;
  expect_right(target, c);
}

ATTN_TEST(may_have_more_rows_than_the_plan_has_tokens) {
  Case c = prompts("padded", {{130, 600}});
  c.plan.max_tokens = 130;
  c.layout.rows_after = 300;
  expect_right(target, c);
}

// Only the first token lists the second block, which the causal mask hides from it.
ATTN_TEST(need_no_page_for_a_block_that_is_listed_and_not_seen) {
  Layer layer(target, prompts("unseen", {{256, 256}}));
  for (int32_t i = 0; i < 256 * 8; ++i)
    layer.masks.select(i / 8, i / 4 % 2, i % 4, i % 4 == 0 ? 0 : i == 1 ? 1 : -1);
  layer.masks.block_indices.upload();
  layer.table->pages->set(layer.table->first_entry(0) + 1, -1);
  layer.table->pages->upload();
  layer.step();
  expect_right(layer);
}

ATTN_TEST(take_any_finite_logits) {
  for (const double sign : {1, -1}) {
    Case c = prompts(std::format("sign {:g}", sign), {{128, 500}});
    c.plan.scale = 1;
    c.q = [sign](Element e) { return e.d == 0 ? sign * 0x1p34 : 0; };
    c.k = [](Element e) {
      return e.d == 0 ? std::exp2(e.token % 16 + std::floor(e.token / 128.0) * 16 - 20) : 0;
    };
    expect_right(target, c);
  }
}

ATTN_TEST_THAT_RUNS(kOnGpu, take_every_type_and_layout) {
  for (const attn_dtype q : {ATTN_DTYPE_BF16, ATTN_DTYPE_F16}) {
    for (const attn_dtype kv : {q, target.fp8()}) {
      for (const int32_t page_size : {0, 1, 24, 256}) {
        Case c = prompts(std::format("pages of {}", page_size), {{200, 1500}, {129, 129}});
        c.plan.page_size = page_size;
        c.layout.rope_dim = page_size <= 1 && kv == q ? 64 : 0;
        c.layout.scaling = Scaling::kPerHead;
        const attn_dtype out = page_size == 1 ? ATTN_DTYPE_F32 : page_size == 24 ? target.fp8() : q;
        expect_right(target, with_types(c, q, kv, out));
      }
    }
  }
}

ATTN_TEST_THAT_RUNS(kOnGpu, take_any_group_and_list) {
  for (const auto& [group, top_k] : {std::pair{1, 1}, {3, 64}, {7, 9}, {16, 16}, {64, 33}}) {
    Case c = prompts(std::format("{} heads, {} blocks", group, top_k), {{150, 4000}});
    c.plan.q_heads = 2 * group;
    c.plan.top_k = top_k;
    expect_right(target, c);
  }
}

// The window starts inside a block, and blocks left of it have no pages.
ATTN_TEST_THAT_RUNS(kOnGpu, keep_their_masks) {
  Case c = prompts("window", {{300, 2000}, {200, 200}});
  c.plan.top_k = 12;
  c.plan.window = 500;
  expect_right(target, c);
  c.name = "chunks, not causal";
  c.plan.window = c.plan.causal = 0;
  c.plan.chunk_size = 900;
  expect_right(target, c);
}

// Rounds end inside requests and between heads, and one has as many segments as it can.
ATTN_TEST_THAT_RUNS(kOnGpu, may_take_several_rounds) {
  Case c = prompts("long", {{1, 50}, {2500, 2600}, {5, 900}, {300, 9000}});
  c.plan.top_k = 16;
  for (const int32_t multiprocessors : {132, 3}) {
    c.multiprocessors = multiprocessors;
    expect_right(target, c);
  }
  c = prompts("many", {{64, 64}});
  c.requests.resize(48, {128, 400});
  c.requests.push_back({64, 64});
  expect_right(target, c);
}

// Each block gets a few tokens, or one block gets all.
ATTN_TEST_THAT_RUNS(kOnGpu, may_choose_blocks_unevenly) {
  Case c = prompts("spread", {{2048, 128 * 4096}});
  c.plan.kv_heads = 1;
  c.plan.top_k = 16;
  c.plan.kv_dtype = target.fp8();
  expect_right(target, c);
  c.name = "crowded";
  c.requests = {{2048, 4096}};
  variant(c.name, [&] {
    Layer layer(target, c);
    for (int32_t i = 0; i < 2048 * 16; ++i)
      layer.masks.select(i / 16, 0, i % 16, i % 16 == 5 ? 0 : -1);
    layer.masks.block_indices.upload();
    layer.step();
    expect_right(layer);
  });
}

ATTN_TEST(keep_the_largest_fp8_values) {
  Case c = with_types(prompts("largest", {{128, 500}}), ATTN_DTYPE_BF16, target.fp8());
  c.layout.scaling = Scaling::kNone;
  c.q = zero;
  c.v = [](Element e) { return e.d % 2 == 0 ? 448 : -448; };
  expect_right(target, c);
}

// Partial rows are fp16, but not the values that they stand for.
ATTN_TEST(keep_the_range_of_bf16) {
  for (const double size : {1e-25, 1e25}) {
    Case c = prompts(std::format("values near {:g}", size), {{128, 500}});
    c.v = [size](Element e) { return size * std::sin(e.token * 131 + e.d); };
    expect_right(target, c);
  }
}

}  // namespace
}  // namespace attn::test
