// Prompts over so many keys that Hopper's blocks work as pairs. The schedule's tests show that
// these shapes do.
#include "tests/contract/paths.h"

namespace attn::test {
namespace {

Case long_context(std::string name, int32_t multiprocessors) {
  Case c{.name = std::format("{} on {} SMs", name, multiprocessors),
         .requests = {{60, 3001}, {1, 130}, {50, 2500}},
         .sinks = ATTN_DTYPE_F32,
         .multiprocessors = multiprocessors};
  c.plan.q_heads = 8;
  c.plan.max_query_len = c.plan.max_tokens = 200;
  return c;
}

ATTN_TEST_THAT_RUNS(kOnGpu, serve_each_size_and_type) {
  for (const int32_t multiprocessors : {2, 132}) {
    for (const int32_t dim : {72, 96, 128, 192, 256}) {
      Case c = long_context(std::format("size {}", dim), multiprocessors);
      c.plan.dim_qk = dim;
      c.plan.dim_v = dim == 192 ? 128 : dim;
      c.plan.scale = 0.1F;
      expect_right(target, c);
      expect_right(target, with_types(c, ATTN_DTYPE_F16, ATTN_DTYPE_F16));
    }
  }
}

ATTN_TEST_THAT_RUNS(kOnGpu, follow_pages_and_masks) {
  for (const int32_t multiprocessors : {2, 6, 132}) {
    for (const int32_t page_size : {0, 16, 24, 256}) {
      Case c = long_context(std::format("pages of {}", page_size), multiprocessors);
      c.plan.page_size = page_size;
      expect_right(target, c);
      c.name += ", with a window";
      c.plan.window = 2222;
      expect_right(target, c);
    }
  }
}

ATTN_TEST_THAT_RUNS(kOnGpu, may_leave_one_half_without_rows) {
  for (const int32_t dim : {80, 128}) {
    Case c = long_context(std::format("size {}", dim), 132);
    c.requests = {{2880, 5001}, {10, 40}};
    c.plan.max_query_len = c.plan.max_tokens = 0;
    c.plan.dim_qk = dim;
    expect_right(target, c);
  }
}

// Decodes have no prefill work but their prefix, which ends inside a tile.
ATTN_TEST_THAT_RUNS(kOnGpu, read_shared_prefixes) {
  for (const int32_t multiprocessors : {2, 132}) {
    Case c = long_context("one prefix", multiprocessors);
    c.plan.shared_prefixes = 1;
    c.requests.assign(60, {1, 2530});
    c.prefixes = {{60, 2500}};
    expect_right(target, c);
    c.name += ", another for drafts, and a prompt";
    c.requests.insert(c.requests.end(), 17, {3, 3100});
    c.prefixes.push_back({17, 3001});
    c.requests.push_back({50, 2500});
    expect_right(target, c);
    c.name += ", on the second of two ranks";
    c.plan.cp_size = 2;
    c.plan.cp_rank = 1;
    expect_right(target, c);
  }
}

// With runs of 72, rank 1 has keys for only the second half of the last request's pair, and rank 2
// has none for either.
ATTN_TEST_THAT_RUNS(kOnGpu, serve_each_context_parallel_rank) {
  for (const int32_t multiprocessors : {2, 132}) {
    for (const int32_t interleave : {1, 72}) {
      for (const int32_t rank : {0, 1, 2}) {
        Case c = long_context(std::format("rank {} by {}", rank, interleave), multiprocessors);
        c.requests = {{60, 9001}, {1, 130}, {50, 7500}, {60, 100}};
        c.plan.cp_size = 3;
        c.plan.cp_rank = rank;
        c.plan.cp_interleave = interleave;
        expect_right(target, c);
        c.name += ", with a window";
        c.plan.window = 6666;
        expect_right(target, c);
      }
    }
  }
}

ATTN_TEST_THAT_RUNS(kOnGpu, join_the_two_parts_of_k) {
  for (const int32_t multiprocessors : {2, 132}) {
    for (const int32_t dim : {96, 128, 256}) {
      Case c = long_context(std::format("size {}", dim), multiprocessors);
      c.plan.dim_qk = dim;
      c.plan.page_size = 0;
      c.layout.rope_dim = dim == 96 ? 32 : 64;
      expect_right(target, c);
    }
    Case c = long_context("MLA's prefill", multiprocessors);
    use_mla_prefill(c);
    c.layout.rope_dim = 64;
    c.requests = {{250, 4001}, {1, 130}, {200, 3500}};
    c.plan.max_query_len = c.plan.max_tokens = 0;
    expect_right(target, c);
  }
}

ATTN_TEST_THAT_RUNS(kOnGpu, outlast_a_run_of_bad_pages) {
  Case c = long_context("bad pages", 2);
  Layer layer(target, c);
  for (int32_t page = 20; page < 150; ++page)
    layer.table->pages->set(layer.table->first_entry(0) + page, -1);
  layer.table->pages->upload();
  require(layer.schedule(target.stream()));
  expect_fault(target, layer.run(target.stream()), layer.status, ATTN_FAULT_PAGE, 0);
  layer.download_outputs();
  expect_right(layer, {.ignored_request = 0});
}

}  // namespace
}  // namespace attn::test
