// The rules of the ABI: struct sizes, handles, threads and workspaces.
#include <cstddef>
#include <cstring>
#include <deque>
#include <thread>

#include "tests/contract/test.h"

extern "C" int32_t version_seen_from_c();

namespace attn::test {
namespace {

// A struct as a later header might declare it.
template <typename Struct>
struct Longer {
  Struct known;
  uint64_t added = 0;

  explicit Longer(const Struct& given) : known(given) { known.struct_size = sizeof *this; }
};

// Whatever follows a short struct in memory must not be read.
template <typename Struct>
Struct cut_at(Struct given, size_t size) {
  std::memset(reinterpret_cast<char*>(&given) + size, 0xAB, sizeof given - size);
  given.struct_size = size;
  return given;
}

ATTN_TEST_THAT_RUNS(kOnce, version_matches_the_header_in_c99) {
  assert_int_equal(version_seen_from_c(), ATTN_VERSION);
}

ATTN_TEST(shorter_structs_work) {
  Layer layer(target, {.requests = mixed_batch()});
  const attn_plan_desc desc = cut_at(plan_desc_of(layer.spec), offsetof(attn_plan_desc, window));
  attn_plan* plan = nullptr;
  require(attn_plan_create(target.backend(), &desc, &plan));
  layer.plan.reset(plan, attn_plan_destroy);
  layer.batch = cut_at(layer.batch, offsetof(attn_batch, kv_offsets));
  layer.args = cut_at(layer.args, offsetof(attn_run_args, k));
  layer.table->table = cut_at(layer.table->table, offsetof(attn_page_table, row_stride));
  layer.step();
  expect_right(layer);
}

ATTN_TEST(longer_structs_work_if_their_tail_is_zero) {
  Layer layer(target, {.requests = mixed_batch()});
  Longer table(layer.table->table);
  layer.args.page_table = &table.known;
  Longer batch(layer.batch);
  Longer args(layer.args);
  const auto schedule = [&] {
    return attn_schedule(layer.plan.get(), &batch.known, layer.args.workspace,
                         layer.args.workspace_bytes, target.stream());
  };
  const auto run = [&] {
    return attn_run(layer.plan.get(), layer.kv.cache.get(), &args.known, target.stream());
  };
  require(schedule());
  require(run());
  layer.download_outputs();
  expect_right(layer);

  batch.added = table.added = 1;
  expect_error(schedule(), ATTN_ERROR_UNSUPPORTED, {"batch", "struct_size"});
  expect_error(run(), ATTN_ERROR_UNSUPPORTED, {"page_table", "struct_size"});
  args.added = 1;
  expect_error(run(), ATTN_ERROR_UNSUPPORTED, {"args", "struct_size"});
}

ATTN_TEST_THAT_RUNS(kOnce, results_fill_only_the_caller_s_struct) {
  auto info = cut_at(sized<attn_device_info>(), offsetof(attn_device_info, name));
  require(attn_backend_info(target.backend(), &info));
  assert_int_equal(info.device_type, ATTN_DEVICE_CPU);
  assert_int_equal(info.struct_size, offsetof(attn_device_info, name));
  assert_int_equal(static_cast<uint8_t>(info.name[0]), 0xAB);

  info.struct_size = 0;
  expect_error(attn_backend_info(target.backend(), &info), ATTN_ERROR_INVALID,
               {"struct_size is 0"});
}

ATTN_TEST_THAT_RUNS(kOnce, status_record_has_a_public_layout) {
  auto fault = sized<attn_fault>();
  assert_int_equal(attn_fault_decode(0, &fault), ATTN_OK);
  assert_int_equal(fault.kind, ATTN_FAULT_NONE);
  expect_error(attn_fault_decode(0x7FFFFFFA00000004, &fault), ATTN_ERROR_METADATA, {"5", "page"});
  assert_int_equal(fault.kind, ATTN_FAULT_PAGE);
  assert_int_equal(fault.index, 5);
  assert_int_equal(attn_fault_decode(0x7FFFFFFA00000004, nullptr), ATTN_ERROR_METADATA);
}

ATTN_TEST(handles_may_be_destroyed_in_any_order) {
  Layer layer(target, {.requests = mixed_batch()});
  auto backend_desc = sized<attn_backend_desc>();
  backend_desc.device_type = target.info().device_type;
  const attn_plan_desc plan_desc = plan_desc_of(layer.spec);
  const attn_cache_desc cache_desc = layer.kv.desc();
  attn_backend* backend = nullptr;
  attn_plan* plan = nullptr;
  attn_cache* cache = nullptr;
  require(attn_backend_create(&backend_desc, &backend));
  require(attn_plan_create(backend, &plan_desc, &plan));
  require(attn_cache_create(backend, &cache_desc, &cache));
  require(attn_backend_destroy(backend));
  layer.plan.reset(plan, attn_plan_destroy);
  layer.kv.cache.reset(cache, attn_cache_destroy);
  layer.step();
  expect_right(layer);

  assert_int_equal(attn_backend_destroy(nullptr), ATTN_OK);
  assert_int_equal(attn_plan_destroy(nullptr), ATTN_OK);
  assert_int_equal(attn_cache_destroy(nullptr), ATTN_OK);
}

ATTN_TEST(plans_take_turns_in_one_workspace) {
  Case other{.requests = {{1, 2000}, {1, 50}}, .multiprocessors = 132};
  other.plan.dim_qk = 64;
  Layer first(target, {.requests = mixed_batch(), .multiprocessors = 132});
  Layer second(target, other);
  assert_true(second.args.workspace_bytes <= first.args.workspace_bytes);
  second.args.workspace = first.args.workspace;
  for (Layer* layer : {&first, &second, &first, &second}) {
    layer->poison_outputs();
    layer->step();
    expect_right(*layer, {.effort = 0.25});
  }
}

// Each thread has its own stream, workspace and batch.
ATTN_TEST(eight_threads_share_a_backend_and_a_plan) {
  constexpr int kThreads = 8;
  Case c{.requests = mixed_batch(), .multiprocessors = 132};
  std::deque<Layer> layers;
  for (int i = 0; i < kThreads; ++i) {
    std::rotate(c.requests.begin(), c.requests.begin() + 1, c.requests.end());
    layers.emplace_back(target, c).plan = layers.front().plan;
  }
  std::array<int, kThreads> failures{};
  const auto work = [&](int i) {
    device_context* own = device_open(target.info().device_type, target.info().device_index);
    for (int step = 0; step < repetitions(target, 200, 2); ++step) {
      failures.at(i) += layers[i].schedule(device_stream(own)) == ATTN_OK ? 0 : 1;
      failures.at(i) += layers[i].run(device_stream(own)) == ATTN_OK ? 0 : 1;
    }
    failures.at(i) += device_synchronize(own) == 0 ? 0 : 1;
    device_close(own);
  };
  target.finish([&] {
    std::array<std::thread, kThreads> threads;
    for (int i = 0; i < kThreads; ++i) threads.at(i) = std::thread(work, i);
    for (std::thread& thread : threads) thread.join();
  });
  for (int i = 0; i < kThreads; ++i) {
    assert_int_equal(failures.at(i), 0);
    layers[i].download_outputs();
    expect_right(layers[i], {.effort = 0.25});
  }
}

ATTN_TEST_THAT_RUNS(kOnce, each_thread_has_its_own_message) {
  assert_int_equal(attn_kernel_count(nullptr), ATTN_ERROR_INVALID);
  const std::string mine = attn_last_error();
  std::string before = "unset";
  std::string after;
  std::thread([&] {
    before = attn_last_error();
    attn_plan_workspace_size(nullptr, nullptr);
    after = attn_last_error();
  }).join();
  int32_t count = 0;
  require(attn_kernel_count(&count));
  assert_string_equal(before.c_str(), "");
  assert_string_not_equal(after.c_str(), mine.c_str());
  assert_string_equal(attn_last_error(), mine.c_str());
}

}  // namespace
}  // namespace attn::test
