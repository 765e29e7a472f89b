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
