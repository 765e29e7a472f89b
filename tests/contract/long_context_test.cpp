// Context parallelism, shared prefixes and block sparsity, each against attention without it.
#include "tests/contract/test.h"

#include <deque>

namespace attn::test {
namespace {

// Runs the ranks in turn, and merges them into the outputs of the unsharded case.
void expect_ranks_merge(Target& target, const Case& whole, int32_t ranks, int32_t interleave) {
  variant(std::format("{} ranks by {}", ranks, interleave), [&] {
    Case c = whole;
    c.sinks = ATTN_DTYPE_DEFAULT;
    c.plan.out_dtype = ATTN_DTYPE_F32;
    c.plan.cp_size = ranks;
    c.plan.cp_interleave = interleave;
    std::deque<Layer> shards;
    std::vector<attn_partial> partials(ranks, sized<attn_partial>());
    for (attn_partial& partial : partials) {
      Layer& shard = shards.emplace_back(target, c);
      shard.step();
      ATTN_BIND(partial, out, shard.out);
      ATTN_BIND(partial, lse, shard.lse);
      ++c.plan.cp_rank;
    }

    Layer layer(target, whole);
    auto args = sized<attn_merge_args>();
    args.num_partials = ranks;
    args.partials = partials.data();
    args.num_tokens = layer.num_tokens;
    args.heads = layer.desc.q_heads;
    args.dim = layer.desc.dim_v;
    args.out_dtype = layer.desc.out_dtype;
    args.sinks = layer.args.sinks;
    args.sinks_bytes = layer.args.sinks_bytes;
    args.sinks_dtype = layer.args.sinks_dtype;
    ATTN_BIND(args, out, layer.out);
    ATTN_BIND(args, lse, layer.lse);
    require(attn_merge(target.backend(), &args, target.stream()));
    layer.download_outputs();
    expect_right(layer);
  });
}

ATTN_TEST(dense_ranks_merge_to_the_whole) {
  Case c{.requests = mixed_batch(), .sinks = ATTN_DTYPE_F32, .multiprocessors = 132};
  expect_ranks_merge(target, c, 2, 1);
  expect_ranks_merge(target, c, 3, 16);
  c.plan.window = 100;
  c.plan.alibi = 1;
  expect_ranks_merge(target, c, 4, 50);
}

ATTN_TEST(mla_ranks_merge_to_the_whole) {
  Case c{.requests = {{1, 900}, {4, 300}, {1, 2}}, .multiprocessors = 132};
  use_mla(c, 16);
  expect_ranks_merge(target, c, 4, 1);
  expect_ranks_merge(target, c, 2, 64);
}

ATTN_TEST(sparse_ranks_merge_to_the_whole) {
  Case c{.requests = {{1, 3000}, {4, 1000}, {1, 70}}, .multiprocessors = 132};
  c.plan.q_heads = 32;
  c.plan.top_k = 5;
  c.plan.block_size = 128;
  expect_ranks_merge(target, c, 2, 128);
  expect_ranks_merge(target, c, 3, 1);
}

// Each rank stands for one chunk of cached context. Some requests have none in most chunks.
ATTN_TEST_THAT_RUNS(kUnsanitized, thirty_two_fp32_chunks_lose_no_accuracy) {
  Case c{.layout = {.rope_dim = 64},
         .requests = {{70, 2048}, {90, 90}, {20, 700}},
         .multiprocessors = 8};
  use_mla_prefill(c);
  expect_ranks_merge(target, c, 32, 64);
}

ATTN_TEST(prefix_hints_change_no_result) {
  Case base{.requests = {{1, 1100},
                         {1, 1024},
                         {4, 1030},
                         {0, 1024},
                         {1, 2000},
                         {1, 200},
                         {70, 400},
                         {1, 500},
                         {1, 300},
                         {2, 131},
                         {1, 90}},
            .prefixes = {{5, 1024}, {1, 64}, {0, 0}, {2, 320}, {2, 130}},
            .multiprocessors = 132};
  base.plan.shared_prefixes = 1;
  std::vector<Case> cases(8, base);
  cases[1].plan.shared_prefixes = 0;
  cases[2].sinks = ATTN_DTYPE_F32;
  cases[2].multiprocessors = 3;
  cases[3].plan.kv_dtype = target.fp8();
  cases[4].plan.window = 600;
  cases[5].plan.softcap = 2;
  cases[6].plan.cp_size = 2;
  use_mla(cases[7], 8);
  for (const Case& c : cases) expect_right(target, c);
}

ATTN_TEST(many_samples_share_one_prompt) {
  Case c{.prefixes = {{100, 2048}}, .multiprocessors = 132};
  c.plan.q_heads = 8;
  c.plan.shared_prefixes = 1;
  for (int32_t r = 0; r < 100; ++r) c.requests.push_back({1, 2049 + r});
  expect_right(target, c);
}

ATTN_TEST(selecting_every_block_equals_dense_attention) {
  for (const int32_t page_size : {128, 16}) {
    Case dense{.requests = {{1, 1500}, {4, 1153}, {1, 1}, {40, 300}}, .multiprocessors = 132};
    dense.plan.q_heads = 32;
    dense.plan.page_size = page_size;
    Case sparse = dense;
    sparse.plan.top_k = 16;
    sparse.plan.block_size = 128;
    sparse.block_padding = 0;
    expect_right(target, sparse, [&](Layer& selected) {
      Layer whole(target, dense);
      whole.out = selected.out;
      whole.lse = selected.lse;
      expect_right(whole);
    });
  }
}

ATTN_TEST_THAT_RUNS(kUnsanitized, top_16_blocks_of_a_long_fp8_context) {
  for (const attn_dtype q_dtype : {attn_dtype{ATTN_DTYPE_BF16}, target.fp8()}) {
    Case c{.layout = {.kv = KvLayout::kPackedRows}, .requests = {{1, 65536}, {4, 20001}, {1, 900}}};
    c.plan.q_heads = 64;
    c.plan.kv_heads = 4;
    c.plan.q_dtype = q_dtype;
    c.plan.kv_dtype = target.fp8();
    c.plan.page_size = 128;
    c.plan.top_k = 16;
    expect_right(target, c);
  }
}

}  // namespace
}  // namespace attn::test
