// attn_capture: its file holds all that a run depends on, and little else.
#include <sys/resource.h>

#include <csignal>

#include "src/verify/random_case.h"
#include "src/verify/replay_arguments.h"
#include "src/verify/replay_audit.h"
#include "tests/contract/scratch.h"

#include "tests/contract/test.h"

namespace attn::test {
namespace {

using formats::CaptureT;

attn_status capture(const Layer& layer, const std::string& path, int32_t tensors = 1) {
  const attn_capture_desc desc{sizeof desc, tensors, path.c_str()};
  return attn_capture(layer.plan.get(), layer.kv.cache.get(), &layer.batch, &layer.args, &desc,
                      layer.target.stream());
}

CaptureT captured(const Layer& layer, int32_t tensors = 1) {
  const Scratch scratch;
  require(capture(layer, scratch.path("call"), tensors));
  return formats::read_capture(scratch.path("call"));
}

struct Replayed {
  Outputs outputs;
  uint64_t status = 0;
};

// In fresh memory, from nothing but the capture.
Replayed replay(Target& target, const CaptureT& capture) {
  std::vector<std::shared_ptr<char>> memory;
  const auto place = [&](const void* data, uint64_t bytes) {
    memory.emplace_back(target.allocate("a replay's buffer", bytes, 0xFF),
                        [&](char* buffer) { target.release(buffer); });
    if (data != nullptr) target.upload(memory.back().get(), data, bytes);
    return memory.back().get();
  };
  Arguments call(capture, place);
  attn_plan_desc desc = formats::desc_of(*capture.plan);
  formats::apply(*capture.choice, desc);
  attn_backend* backend = target.backend(capture.origin->multiprocessors);
  attn_plan* plan = nullptr;
  attn_cache* cache = nullptr;
  require(attn_plan_create(backend, &desc, &plan));
  if (capture.pages) require(attn_cache_create(backend, &call.cache, &cache));
  attn_cache* extra_cache = nullptr;
  if (capture.extra_pages) require(attn_cache_create(backend, &call.extra_cache, &extra_cache));
  attn_run_args& args = call.run;
  args.extra_cache = extra_cache;
  require(attn_plan_workspace_size(plan, &args.workspace_bytes));
  args.workspace = place(nullptr, args.workspace_bytes);
  for (const attn_status status :
       {attn_schedule(plan, &call.batch, args.workspace, args.workspace_bytes, target.stream()),
        attn_run(plan, cache, &args, target.stream())}) {
    if (status != ATTN_ERROR_METADATA) require(status);
  }

  Replayed result{call.outputs(std::bind_front(&Target::download, &target))};
  target.download(&result.status, args.status, sizeof result.status);
  attn_cache_destroy(cache);
  attn_cache_destroy(extra_cache);
  attn_plan_destroy(plan);
  return result;
}

void expect_replay_right(Target& target, const CaptureT& capture) {
  const Replayed replayed = replay(target, capture);
  expect(replayed.status == 0, "the replay met bad metadata");
  if (replayed.status != 0) return;
  const Audit audit(capture);
  if (capture.has_tensors) {
    const Outputs recorded{capture.out->data,
                           capture.lse ? capture.lse->data : std::vector<uint8_t>()};
    expect(audit.same_bits(replayed.outputs, recorded), "the replay gave other bits");
  }
  const attn_plan_desc desc = formats::desc_of(*capture.plan);
  const auto comparisons = audit.compare({replayed.outputs}, 1e7);
  for (const Comparison& c : comparisons[0]) {
    expect(!c.wrong(ref_tolerance(&desc)),
           std::format("request {}, query {} has error {:g}", c.request, c.query, c.error));
  }
}

ATTN_TEST(replay_gives_the_same_bits) {
  for (int seed = 0; seed < repetitions(target, 60, 120); ++seed) {
    variant(std::format("seed {}", seed), [&] {
      const attn_phase phase = seed % 3 == 0 ? ATTN_PHASE_PREFILL : ATTN_PHASE_DECODE;
      Layer layer(target, random_case(target, phase, seed));
      layer.step();
      const CaptureT capture = captured(layer);
      expect(capture.out->data == layer.out.bits(0, layer.num_tokens), "it holds another output");
      expect_replay_right(target, capture);
    });
  }
}

ATTN_TEST(replay_pads_output_rows_that_a_gpu_cannot_take_packed) {
  Case c{.layout = {.out = Order::kSlice}, .requests = {{1, 100}, {30, 30}}};
  c.plan.dim_qk = 72;
  c.plan.out_dtype = target.fp8();
  expect_right(target, c, [&](Layer& layer) { expect_replay_right(target, captured(layer)); });
}

ATTN_TEST(without_tensors_a_replay_invents_them) {
  for (int seed = 0; seed < repetitions(target, 20, 20); ++seed) {
    variant(std::format("seed {}", seed), [&] {
      Layer layer(target, random_case(target, ATTN_PHASE_DECODE, seed));
      CaptureT capture = captured(layer, 0);
      for (const auto& shaped : tensors_of(capture)) assert_true(shaped.tensor->data.empty());
      invent_inputs(capture);
      expect_replay_right(target, capture);
    });
  }
}

ATTN_TEST(replay_of_slots_lengths_and_an_extra_cache) {
  for (const auto& [ratio, top_k, slots] :
       {std::tuple{4, 20, 0}, {4, 20, 1}, {128, 0, 0}, {0, 20, 1}}) {
    Case c{.name = std::format("ratio {}, slots {}", ratio, slots),
           .requests = {{1, 600}, {4, 130}, {1, 2}}};
    use_mla(c, 8, 512);
    c.plan.row_format = slots == 1 ? ATTN_ROW_PLAIN : ATTN_ROW_PACKED_584;
    c.plan.causal = ratio > 0 ? 1 : 0;
    c.plan.window = ratio > 0 ? 128 : 0;
    c.plan.extra_ratio = ratio;
    c.plan.extra_page_size = ratio > 0 ? 2 : 0;
    c.plan.top_k = top_k;
    c.plan.index_lens = top_k > 0 ? 1 : 0;
    c.plan.indices_are_slots = slots;
    expect_right(target, c, [&](Layer& layer) {
      expect_replay_right(target, captured(layer));
      CaptureT bare = captured(layer, 0);
      expect(bare.format_version == 2, "a reader of format 1 would misread it");
      invent_inputs(bare);
      expect_replay_right(target, bare);
    });
  }
}

ATTN_TEST(empty_batches) {
  for (const int32_t page_size : {0, 16}) {
    for (const auto& requests : std::vector<std::vector<Request>>{{{0, 0}}, {{0, 50}}, {{2, 0}}}) {
      Case c{.requests = requests};
      c.plan.page_size = page_size;
      expect_right(target, c, [&](Layer& layer) { expect_replay_right(target, captured(layer)); });
    }
  }
}

ATTN_TEST(only_the_pages_that_were_read) {
  const auto expect_pages = [&](const Case& c, size_t pages) {
    expect_right(target, c, [&](Layer& layer) {
      const CaptureT capture = captured(layer);
      assert_int_equal(capture.pages->original_ids.size(), pages);
      assert_int_equal(capture.k->data.size(), pages * 16 * c.plan.kv_heads * 128 * 2);
    });
  };
  Case c{.layout = {.spare_pages = 100}, .requests = {{1, 1000}, {0, 500}, {2, 17}}};
  expect_pages(c, 63 + 2);
  c.plan.window = 40;  // Keys 960 to 999.
  expect_pages(c, 3 + 2);

  Case shared{.requests = {{1, 170}, {1, 170}}, .prefixes = {{2, 160}}};
  expect_pages(shared, 10 + 2);

  Case sparse{.requests = {{1, 1024}}, .block_padding = 0};
  sparse.plan.kv_heads = 1;
  sparse.plan.top_k = 5;
  expect_pages(sparse, 5);
}

ATTN_TEST(bad_metadata_replays_as_the_same_fault) {
  const auto expect_same_fault = [&](attn_fault_kind kind, const auto& spoil) {
    Layer layer(target, {.requests = mixed_batch()});
    spoil(layer);
    layer.schedule(target.stream());
    layer.run(target.stream());
    const CaptureT capture = captured(layer);
    assert_int_equal(capture.status & UINT32_MAX, kind);
    assert_int_equal(replay(target, capture).status, capture.status);
  };
  const auto set = [](const ArrayPtr& array, int64_t index, double value) {
    array->set(index, value);
    array->upload();
  };
  expect_same_fault(ATTN_FAULT_PAGE,
                    [&](Layer& l) { set(l.table->pages, l.table->first_entry(4) + 2, 1 << 30); });
  expect_same_fault(ATTN_FAULT_KV_LEN, [&](Layer& l) { set(l.kv_lens, 1, INT32_MAX); });
  expect_same_fault(ATTN_FAULT_KV_LEN, [&](Layer& l) { set(l.kv_lens, 3, -5); });
  expect_same_fault(ATTN_FAULT_OFFSETS, [&](Layer& l) { set(l.q_offsets, 2, INT32_MIN); });
}

ATTN_TEST(bad_arguments_write_nothing) {
  const Scratch scratch;
  Layer layer(target, {.requests = {{1, 100}}});
  expect_error(capture(layer, ""), ATTN_ERROR_INVALID, {"path"});
  expect_error(capture(layer, scratch.path("call"), 2), ATTN_ERROR_INVALID, {"tensors is 2"});
  expect_error(capture(layer, scratch.path("no/call")), ATTN_ERROR_FILE, {"no/call", "No such"});
  expect_error(capture(layer, scratch.path(".")), ATTN_ERROR_FILE, {"not a regular file"});
  layer.args.q_bytes = 2;
  expect_error(capture(layer, scratch.path("call")), ATTN_ERROR_INVALID, {"q_bytes is 2"});
  assert_int_equal(scratch.files(), 0);
}

// A stride of 0 makes a huge Q out of one token.
ATTN_TEST(too_large_a_call_is_refused_before_it_is_copied) {
  const Scratch scratch;
  Layer layer(target, {.layout = {.lse = false}, .requests = {{1, 100}}});
  layer.args.num_tokens = 1 << 22;
  layer.args.q_head_stride = 128;
  layer.args.out = reinterpret_cast<void*>(uintptr_t{1} << 56);  // Far from every other buffer.
  layer.args.out_bytes = uint64_t{1} << 40;
  expect_error(capture(layer, scratch.path("call")), ATTN_ERROR_UNSUPPORTED,
               {"the limit is 2097152000", "leave out the tensors"});
  assert_int_equal(scratch.files(), 0);
}

ATTN_TEST_THAT_RUNS(kOnce, failed_write_keeps_the_old_file) {
  const Scratch scratch;
  const std::string path = scratch.path("call");
  Layer layer(target, {.requests = {{1, 1000}}});
  require(capture(layer, path, 0));

  rlimit limit{};
  getrlimit(RLIMIT_FSIZE, &limit);
  const rlimit full_disk{1 << 16, limit.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &full_disk);
  const attn_status status = capture(layer, path, 1);
  setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, handler);

  expect_error(status, ATTN_ERROR_FILE, {"cannot write", "too large"});
  assert_false(formats::read_capture(path).has_tensors);
  assert_int_equal(scratch.files(), 1);
}

ATTN_TEST_THAT_RUNS(kOnGpu, inside_a_graph_it_is_refused_and_harms_nothing) {
  const Scratch scratch;
  Layer layer(target, {.requests = mixed_batch()});
  Graph graph(target, [&](void* stream) {
    require(layer.schedule(stream));
    expect_error(capture(layer, scratch.path("call")), ATTN_ERROR_INVALID, {"capturing a graph"});
    return layer.run(stream);
  });
  graph.replay();
  layer.download_outputs();
  expect_right(layer);
}

}  // namespace
}  // namespace attn::test
