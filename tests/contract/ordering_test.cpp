// A run sees all earlier work in its stream, even a kernel that lets its successor start early.
#include "tests/contract/late_copy.h"
#include "tests/contract/paths.h"

namespace attn::test {
namespace {

void copy_late(Target& target, void* to, const void* from, uint64_t bytes) {
#ifdef ATTN_TEST_CUDA
  if (target.info().device_type == ATTN_DEVICE_CUDA) {
    return expect(launch_late_copy(to, from, bytes, target.stream()), "the copy was not launched");
  }
#endif
  device_copy(target.device(), to, from, bytes);
}

// The array gets its contents between the schedule and the run. Until then it holds zeros, which
// are wrong but valid, or all ones, which would be a fault.
void expect_waits_for(Layer& layer, const char* name, const ArrayPtr& array) {
  if (!array) return;
  Target& target = layer.target;
  Array contents(target, "late contents", array->dtype(), array->size());
  std::ranges::copy(array->bytes(), contents.host());
  contents.upload();
  char* from = nullptr;
  char* to = nullptr;
  uint64_t bytes = 0;
  contents.bind(from, bytes);
  array->bind(to, bytes);
  for (const int stale : {0x00, 0xFF}) {
    variant(std::format("{} was 0x{:02X}", name, stale), [&] {
      layer.poison_outputs();
      target.finish([&] {
        device_fill(target.device(), to, stale, bytes);
        require(layer.schedule(target.stream()));
        copy_late(target, to, from, bytes);
        require(layer.run(target.stream()));
      });
      layer.download_outputs();
      expect_right(layer, {.effort = 0.02, .detailed = false});
    });
  }
}

void expect_waits_for_each_argument(Target& target, const Case& c) {
  variant(c.name, [&] {
    Layer layer(target, c);
    expect_waits_for(layer, "pages", layer.table->pages);
    expect_waits_for(layer, "rows", layer.table->rows);
    expect_waits_for(layer, "offsets", layer.table->offsets);
    if (c.layout.table != Table::kDense) return;
    expect_waits_for(layer, "block_indices", layer.masks.block_indices.array);
    expect_waits_for(layer, "q", layer.q.array);
    expect_waits_for(layer, "q_scale", layer.q.scales);
    expect_waits_for(layer, "k_scale", layer.kv.k.scales);
    expect_waits_for(layer, "v_scale", layer.kv.v_in_k ? nullptr : layer.kv.v.scales);
    expect_waits_for(layer, "out_scale", layer.out.scales);
    expect_waits_for(layer, "sinks", layer.masks.sinks);
    expect_waits_for(layer, "alibi_slopes", layer.masks.slopes);
  });
}

void expect_waits_with_each_table(Target& target, Case c) {
  for (const Table table : {Table::kDense, Table::kRows, Table::kCsr}) {
    c.layout.table = table;
    expect_waits_for_each_argument(target, c);
  }
}

ATTN_TEST_THAT_RUNS(kUnsanitized, run_waits_for_its_arguments) {
  for (const Case& path : every_path(600)) {
    // Only CUDA has kernels that start early.
    if (target.info().device_type != ATTN_DEVICE_CUDA && path.plan.dim_qk != 64) continue;
    expect_waits_with_each_table(target, path);
    if (path.plan.dim_qk > 128 || path.plan.alibi != 0) continue;
    expect_waits_for_each_argument(target,
                                   with_types(path, target.fp8(), target.fp8(), target.fp8()));
  }
}

ATTN_TEST(run_waits_in_mixed_sparse_and_shared_batches) {
  const Case mixed{.name = "mixed", .requests = {{1, 700}, {40, 90}, {3, 20}}};
  expect_waits_with_each_table(target, mixed);

  Case roomy = mixed;
  roomy.name = "with room for a prompt";
  roomy.plan.max_query_len = roomy.plan.max_tokens = 200;
  expect_waits_with_each_table(target, roomy);
  for (const int32_t q_len : {1, 40}) {
    roomy.name = std::format("a lone request of {}", q_len);
    roomy.requests = {{q_len, 90}};
    roomy.layout.rows_after = 40;
    expect_waits_with_each_table(target, roomy);
  }

  Case small_pages = mixed;
  small_pages.name = "pages of one key";
  small_pages.plan.page_size = 1;
  expect_waits_with_each_table(target, small_pages);

  Case sparse{.name = "sparse", .requests = {{1, 900}, {2, 500}}};
  sparse.plan.page_size = 128;
  sparse.plan.top_k = 3;
  expect_waits_with_each_table(target, sparse);

  Case shared{.name = "shared", .requests = {{1, 600}, {1, 530}}, .prefixes = {{2, 512}}};
  shared.plan.shared_prefixes = 1;
  expect_waits_with_each_table(target, shared);
}

}  // namespace
}  // namespace attn::test
